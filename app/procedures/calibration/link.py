"""Link an imported run to a bench: tune the bench, and confirm with a few frames that the Model matches it."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from app.config.schema import Config
from app.errors import LabError
from app.files.runs.manifest import LinkResult, LinkStep, RecoveryStep
from app.files.runs.store import FrameBlock, FrameRole, Run
from app.procedures import checkpoints
from app.procedures.acquisition.frame_budget import FrameBudget
from app.procedures.acquisition.frame_source import FrameSource
from app.procedures.acquisition.probe_dataset import MIN_USABLE_CORRELATION, REFERENCE_COUNT, correct_for_noise
from app.procedures.acquisition.recorder import FrameRecorder
from app.procedures.events import Linked, Monitor
from app.procedures.validation.bench_validator import BenchValidator
from app.procedures.validation.speckle_test import generate_test_masks
from drivers.bench.base import Bench
from drivers.types import Real, Shape
from models.core.control_loop import SampleBatch
from models.fiber.base import GridModel
from models.fiber.diagnostics.orientation import Orientation, find_orientation
from models.fiber.preprocessing.binning import find_hot_pixels
from models.fiber.preprocessing.registration import correlate_repeats
from models.fiber.preprocessing.speckle_statistics import compute_core_brightness
from models.fiber.transmission.field_vae import FieldVAE
from models.fiber.transmission.unmodulated import add_unmodulated_field, estimate_unmodulated_field

# Over all frames, so that the best of 128 orientations does not reach MIN_USABLE_CORRELATION by chance.
MIN_COMPARED_PIXELS = 1500
MAX_LINK_FRAMES = 48
MIN_UNMODULATED_GAIN = 0.005  # in speckle correlation, for which a fitted unmodulated field is kept
MISMATCH_ADVICE = (
    "No flip, transposition or phase sign of the masks or the frames makes them match. Check the --order of flattened "
    "arrays, and that the camera's ROI, the active area and the polariser are as they were. If only the fiber has "
    "moved, recover the run."
)


@checkpoints.wrap_out_of_memory_errors()
def link_bench(bench: Bench, run: Run, config: Config, monitor: Monitor, *, allows_moved: bool = False) -> None:
    """Link the imported `run` to `bench`. If they do not match, raise LabError and leave the run unlinked.

    With `allows_moved`, a mismatch that no orientation explains is attributed to a moved fiber, and accepted.
    """
    model = checkpoints.load_calibrated_model(run, config).model
    _check_shape("inputs", model.setup.input_shape, bench.input_shape, run)
    placeholder = run.manifest.bench
    step = run.begin_step(LinkStep, config, placeholder=placeholder)
    try:
        recorder = FrameRecorder(bench, run, step, monitor)
        recorder.source = FrameSource(bench, monitor)  # accepts any frame shape; a wrong one is reported below
        samples, repeatability = _acquire_speckle(recorder, model)
        frame_shape = samples.outputs.shape[1], samples.outputs.shape[2]
        _check_shape("pixels", (len(model.binning.bad_pixels), model.binning.bad_pixels.shape[1]), frame_shape, run)
        model.setup = replace(model.setup, full_scale=bench.full_scale)
        is_hot = _find_hot_pixels(model, samples, bench.tuning.dark)
        run.write_arrays(step, "hot", {"hot": is_hot.cpu().numpy()})
        model.binning = replace(model.binning, bad_pixels=model.binning.bad_pixels | is_hot)

        gain, score = _score_model(model, samples)
        orientation = find_orientation(model, replace(samples, exposure=samples.exposure * gain))
        field = _fit_unmodulated_field(run, model, samples, score)
        if field is not None and isinstance(model, FieldVAE):
            gain, score = _score_model(add_unmodulated_field(model, field), samples)
        correlation = correct_for_noise(score, repeatability)
        orientation = replace(orientation, correlation=correct_for_noise(orientation.correlation, repeatability))
        mismatch = f"{run.directory} does not match this bench: its speckle correlates at {correlation:.2f}."
        if orientation.correlation > max(MIN_USABLE_CORRELATION, 1.5 * correlation):
            raise LabError(f"{mismatch} {_describe_orientation(orientation, run)}")
        if gain <= 0 or (correlation < MIN_USABLE_CORRELATION and not allows_moved):
            raise LabError(f"{mismatch} {MISMATCH_ADVICE}")
        assert run.manifest.bench
        run.manifest.bench.gain = gain
        step.result = LinkResult(
            emulated=bench.is_emulated,
            frames=bench.tuning.frames + recorder.source.frame_count,
            measured_correlation=correlation,
            repeatability=repeatability,
            unmodulated_field=None if field is None else (field.real, field.imag),
        )
    finally:
        if not step.result:
            run.manifest.bench = placeholder
        run.save()
    monitor.emit(Linked(step.result))


def unlink_if_unmatched(run: Run) -> None:
    """Undo the link of `run` after a failed recovery, if neither the link nor any recovery matched the bench."""
    if not ((link := run.link_step) and link.result and link.result.measured_correlation < MIN_USABLE_CORRELATION):
        return
    recoveries = [step for step in run.list_steps(RecoveryStep) if step.number > link.number]
    if not any(step.result and step.result.converged for step in recoveries):
        for step in recoveries:
            step.state, step.validations = None, []
        link.result, run.manifest.bench = None, link.placeholder
        run.save()


def _score_model(model: GridModel, samples: SampleBatch) -> tuple[float, float]:
    """Return the ratio of measured to predicted counts, and the speckle correlation of the two."""
    measured = model.bin_samples(samples)
    predicted_intensity = (model.predict_frames(measured.masks).sum((1, 2)) * measured.exposure).sum()
    gain = float(measured.frames[:, model.core_mask].sum() / predicted_intensity)
    return gain, model.score_prediction(replace(measured, exposure=measured.exposure * gain))


def _find_hot_pixels(model: GridModel, samples: SampleBatch, dark: Real | None) -> Tensor:
    """Return (H, W) booleans for pixels that are hot in `dark`, or far above the prediction in every frame."""
    gain, _ = _score_model(model, samples)
    speckle_level, device = abs(gain) * compute_core_brightness(model.envelope), model.compute.device
    predicted = model.binning.expand_images(model.predict_frames(samples.inputs)) * gain
    excess = samples.outputs.to(device) / samples.exposure.to(device)[:, None, None] - predicted
    is_hot = find_hot_pixels(excess.amin(0), 10 * speckle_level)
    return is_hot if dark is None else is_hot | find_hot_pixels(torch.from_numpy(dark).to(device), speckle_level)


def _fit_unmodulated_field(run: Run, model: GridModel, samples: SampleBatch, score: float) -> complex | None:
    """Return the unmodulated field that an imported matrix lacks, if adding it raises `score` significantly."""
    if not (run.manifest.imported and run.manifest.imported.source == "matrix" and isinstance(model, FieldVAE)):
        return None
    field = estimate_unmodulated_field(model, model.bin_samples(samples))
    _, new_score = _score_model(add_unmodulated_field(model, field), samples)
    return field if abs(field) < 1 and new_score > max(score + MIN_UNMODULATED_GAIN, MIN_USABLE_CORRELATION) else None


def _acquire_speckle(recorder: FrameRecorder, model: GridModel) -> tuple[SampleBatch, float]:
    """Tune the bench as a calibration does. Return the frames of new random masks, and their repeatability."""
    count = min(max(math.ceil(MIN_COMPARED_PIXELS / len(model.envelope)), REFERENCE_COUNT), MAX_LINK_FRAMES)
    masks = generate_test_masks(recorder.run, recorder.bench, recorder.step.number, 0, count)
    blocks = BenchValidator(recorder, FrameBudget(recorder.bench)).prepare_bench(masks[:REFERENCE_COUNT], 0)
    first, repeated = _concatenate_blocks(blocks, "probe"), _concatenate_blocks(blocks, "reference")
    indices = np.arange(REFERENCE_COUNT, count)
    blocks += recorder.record_blocks("Checking the import", "probe", indices, masks[indices])
    return _concatenate_blocks(blocks, "probe"), correlate_repeats(first.outputs, repeated.outputs.flip(0))


def _concatenate_blocks(blocks: list[FrameBlock], role: FrameRole) -> SampleBatch:
    arrays = zip(*((block.masks, block.frames, block.exposure) for block in blocks if block.role == role), strict=True)
    return SampleBatch(*(torch.from_numpy(np.concatenate(parts)).float() for parts in arrays))


def _check_shape(name: str, imported: Shape, actual: Shape, run: Run) -> None:
    """Raise LabError if the `imported` and `actual` shapes of the inputs or pixels (`name`) differ."""
    if tuple(imported) != tuple(actual):
        advice = "Check the config's bench and the camera's ROI. A matrix that is (inputs, pixels) needs --transpose."
        if tuple(imported) == actual[::-1]:
            advice = "The imported arrays are transposed: import them again, transposed."
        mismatch = f"{imported[0]} × {imported[1]} {name}, but this bench has {actual[0]} × {actual[1]}"
        raise LabError(f"{run.directory} was imported with {mismatch}. {advice}")


def _describe_orientation(orientation: Orientation, run: Run) -> str:
    """Return how the imported arrays differ from the bench in `orientation`, and how to correct the import."""
    transforms = {"masks": orientation.mask_transform, "frames": orientation.frame_transform}
    differences = [f"its {role} are the bench's {name}" for role, name in transforms.items() if name != "unchanged"]
    if orientation.is_sign_reversed:
        differences.append("its phase sign is the opposite of the bench's")
    description = f"It correlates at {orientation.correlation:.2f} given that {', and '.join(differences)}."
    is_matrix = run.manifest.imported and run.manifest.imported.source == "matrix"
    if not is_matrix or set(transforms.values()) not in ({"transposed"}, {"unchanged"}):
        return f"{description} Undo that in the arrays and import them again, or set the bench to match."
    options = {"the other --order": transforms["masks"] == "transposed", "--conjugate": orientation.is_sign_reversed}
    return f"{description} Import it again with {' and '.join(name for name, applies in options.items() if applies)}."
