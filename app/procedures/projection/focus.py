"""Focus on one pixel of the camera, and measure the enhancement."""

import math
from contextlib import suppress
from numbers import Real

import torch

from app.config.schema import Config, ControlSettings
from app.errors import LabError
from app.files.runs.store import Run
from app.procedures import checkpoints
from app.procedures.acquisition import bench_state, fault_messages, probe_dataset
from app.procedures.acquisition.frame_budget import FrameBudget
from app.procedures.acquisition.frame_source import StackAcquirer
from app.procedures.acquisition.linearity import LinearityMonitor, list_bench_warnings
from app.procedures.events import Monitor
from app.procedures.projection.bench_system import compute_exposures, dim_until_unsaturated
from app.procedures.results import FocusResult
from app.procedures.validation.fiber import check_usable, measure_validation, store_validation
from drivers.bench.base import Bench
from models.core.compute import compute_intensity
from models.core.control_loop import SampleBatch
from models.fiber.base import GridModel
from models.fiber.preprocessing import speckle_statistics
from models.fiber.preprocessing.regions import label_pixels
from models.fiber.transmission import operator


@checkpoints.wrap_out_of_memory_errors()
def focus_on_pixel(bench: Bench, run: Run, config: Config, y: float, x: float, monitor: Monitor) -> FocusResult:
    """Focus on the pixel nearest to row `y` and column `x`.

    Raises LabError if the pixel is outside the core or the Model has no transmission matrix, and MovedError if the
    Model no longer describes the fiber.
    """
    row, column = _round_to_pixel("row", y), _round_to_pixel("column", x)
    calibration, model, _ = loaded = checkpoints.load_calibrated_model(run, config)
    if not isinstance(model, operator.HasTransmission):
        advice = checkpoints.advise_field_model(model)
        raise LabError(f"The {calibration.model} Model cannot focus on a pixel. {advice}")
    record = bench_state.restore_bench(bench, run)
    envelope = _expand_to_camera(model, model.envelope)
    height, width = envelope.shape
    if not (0 <= row < height and 0 <= column < width):
        raise LabError(f"Row {row}, column {column} is not in the frame of {height} × {width} pixels.")
    labels = label_pixels(regions := model.locate_regions(), envelope)
    region_index = int(labels[row, column])
    core_brightness = speckle_statistics.compute_core_brightness(envelope.clamp(min=0) * (labels == region_index))
    if envelope[row, column] < speckle_statistics.MIN_BRIGHT_FRACTION * core_brightness:
        raise LabError(f"Row {row}, column {column} is outside the lit core, where the fiber sends no light.")

    acquirer = StackAcquirer(bench, monitor, gain=record.gain)
    validation, probes = measure_validation(bench, run, "focus", loaded, acquirer, monitor)
    speckle = model.bin_samples(probes)
    gain = float(speckle.frames[:, model.core_mask].sum() / model.predict_measurement(speckle).sum())
    if gain < probe_dataset.MIN_RELATIVE_INTENSITY:
        raise fault_messages.NoLightError
    warnings = store_validation(run, validation) + check_usable(run, calibration, validation)

    spot = torch.zeros_like(envelope)
    spot[row, column] = 1
    core_target = model.binning.reduce_images(spot[None])[:, model.core_mask]
    actor = checkpoints.create_unrolled_actor(run, config.model_copy(update={"control": ControlSettings()}))
    progress = monitor.create_progress_callback("Finding the mask", "actor")
    mask = actor.compute_inputs(model, core_target / core_target.max(), progress)
    brightness = gain * float(acquirer.doses.mean())
    displayed_mask = bench.panel.clip_to_displayable(mask.cpu().numpy())
    frame_gains = speckle.frames[:, model.core_mask].sum(1) / model.predict_measurement(speckle).sum((1, 2))
    laser_noise = float(frame_gains.std() / frame_gains.mean())
    budget = FrameBudget(bench)
    linearity = LinearityMonitor(budget, acquirer.source, model, lambda: _store_clip_level(bench, run), laser_noise)

    def measure_focus(dimming: float) -> SampleBatch:
        while True:  # measuring again after a recalibration also puts the focus back on the SLM
            exposure = compute_exposures(bench, model, mask, brightness * dimming)
            counts = acquirer.acquire_frames("Focusing", "trial", displayed_mask, float(exposure[0]))
            samples = SampleBatch(torch.from_numpy(displayed_mask), counts, gain * acquirer.doses.float())
            if not linearity.screen_samples(samples, exposure):
                return samples
            linearity.recalibrate_bench()

    frame, _ = dim_until_unsaturated(bench, model, measure_focus)
    if is_saturated := bool(speckle_statistics.find_saturated_pixels(frame[0, row, column], bench.full_scale)):
        problem = "The focus saturates the camera at its shortest exposure"
        warnings.append(f"{problem}: the enhancement is a lower bound. Dim the laser.")
    if (row, column) != (y, x):
        warnings.append(f"The pixel nearest to ({y}, {x}) is used: row {row}, column {column}.")
    if not calibration.converged:
        warnings.append("The calibration did not converge.")
    transmission = model.get_transmission()
    dose, input_count = gain * float(acquirer.doses[0]), operator.estimate_effective_input_count(transmission)
    speckle_mean = _expand_to_camera(model, _predict_speckle_mean(transmission))
    channel_fraction = _compute_coherent_fraction(transmission, int(core_target.argmax()))
    return FocusResult(
        emulated=bench.is_emulated,
        mask=bench.panel.convert_to_arrays(displayed_mask)[0],
        frame=frame[0].cpu().numpy(),
        predicted=dose * model.binning.expand_images(model.predict_frames(mask))[0].cpu().numpy(),
        core=regions[region_index],
        row=row,
        column=column,
        measured_enhancement=float(frame[0, row, column] / (dose * speckle_mean[row, column])),
        is_lower_bound=is_saturated,
        theoretical_enhancement=operator.compute_ideal_enhancement(input_count) * channel_fraction,
        lit_inputs=input_count,
        frames=acquirer.frame_count,
        warnings=warnings + list_bench_warnings(bench),
    )


def _expand_to_camera(model: GridModel, values: torch.Tensor) -> torch.Tensor:
    """Return the (H, W) image of the (P,) `values` on the core pixels of `model`."""
    return model.binning.expand_images(speckle_statistics.scatter_to_grid(values[None], model.core_mask))[0]


def _predict_speckle_mean(transmission: operator.Transmission) -> torch.Tensor:
    """Return the (P,) mean counts over all random masks, Σₙ |tₙ|². The mean of K probes is uncertain by 1 / √K."""
    if not transmission.is_band_limited:  # the Model has a background that the matrix leaves out
        return transmission.envelope * transmission.intensity_unit
    powers = [compute_intensity(fields).sum((0, 1)) for fields in transmission.iter_fields()]
    return torch.stack(powers).sum(0) * transmission.intensity_unit


def _compute_coherent_fraction(transmission: operator.Transmission, pixel_index: int) -> float:
    """Return the fraction of a core pixel's speckle in its strongest mixture of channels: all that a mask can focus."""
    fields = torch.cat([chunk[..., pixel_index].clone() for chunk in transmission.iter_fields()])[:-1]
    powers = torch.linalg.svdvals(fields).square()
    return float(powers[0] / powers.sum())


def _round_to_pixel(name: str, position: object) -> int:
    if isinstance(position, bool) or not isinstance(position, Real) or not math.isfinite(position):
        raise LabError(f"The {name} of a focus must be a finite number of pixels. Got {position!r}.")
    return math.floor(float(position) + 0.5)


def _store_clip_level(bench: Bench, run: Run) -> None:
    """Store a measured clipping level. If the run is read-only or locked, its next step measures the level again."""
    with suppress(LabError), Run.open_locked(run.directory) as locked_run:
        bench_state.save_clip_level(bench, locked_run)
        run.manifest.bench = locked_run.manifest.bench
