"""Create, save and load a run's Model, Actor, deformation states and probes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.config.model_registry import AMPLITUDE_MODEL_OPTIONS, MODELS
from app.config.schema import Config, ModelName
from app.errors import CorruptFileError, LabError
from app.files.formats.hdf5 import read_arrays
from app.files.runs.manifest import CalibrationResult, FiberState, Step
from app.files.runs.store import Run, read_block
from app.procedures.acquisition.probe_dataset import REFERENCE_COUNT, ProbeDataset
from app.procedures.events import Monitor
from drivers.slm.panel.geometry import Modulation
from drivers.types import Real
from models.core.compute import ComputeContext, join_complex, split_complex
from models.fiber.base import GridModel, ModelSetup
from models.fiber.mask_optimization.unrolled import UnrolledActor
from models.fiber.tracking.deformation_basis import DeformationState
from models.fiber.tracking.tracker import DeformationTracker
from models.fiber.transmission.field_vae import FieldVAE
from models.fiber.transmission.unmodulated import add_unmodulated_field

ModelT = TypeVar("ModelT", bound=GridModel)
DEFORMATIONS_LOST = "The deformation states learned since the calibration are lost with it."
OUT_OF_MEMORY_ADVICE = (
    "All frames are kept in the run. Close other GPU programs, or set compute.device to cpu, and repeat the step. "
    "`refit` can fit the frames on another computer."
)


def select_compute(config: Config) -> ComputeContext:
    """Return the device and precision that `config` selects. Raises LabError if CUDA is selected but absent."""
    if config.compute.device == "cuda" and not torch.cuda.is_available():
        raise LabError("compute.device is cuda, but torch finds no CUDA device. Set it to auto or cpu.")
    return ComputeContext.from_names(config.compute.device, config.compute.precision)


def validate_modulation(model_name: ModelName, modulation: Modulation) -> None:
    """Raise LabError if the Model `model_name` cannot be loaded, or does not support `modulation`."""
    MODELS[model_name].load_class()
    if modulation != "phase" and not MODELS[model_name].supports_amplitude:
        raise LabError(f"The {model_name} Model needs phase inputs. Amplitudes need {AMPLITUDE_MODEL_OPTIONS}.")


@contextmanager
def wrap_out_of_memory_errors(advice: str = OUT_OF_MEMORY_ADVICE) -> Iterator[None]:
    """Convert a GPU out-of-memory error into a LabError that ends with `advice`. Also usable as a decorator."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise LabError(f"The GPU ran out of memory. {advice}") from None


def create_model_setup(run: Run, config: Config, full_scale: float | None = None) -> ModelSetup:
    """Return the constructor settings of a Model for `run`. `full_scale` defaults to that of the run's bench."""
    bench, settings = run.manifest.bench, config.model
    assert bench
    is_amplitude, compute = bench.renderer.modulation == "amplitude", select_compute(config)
    full_scale = full_scale or bench.full_scale
    return ModelSetup(bench.input_shape, full_scale, compute, is_amplitude, settings.beta, settings.latent)


def save_weights(run: Run, step: Step, name: str, state: dict[str, Tensor]) -> None:
    """Write the tensors of `state` to `name`.safetensors in the directory of `step`."""
    run.write_weights(step, name, {key: value.cpu().numpy() for key, value in state.items()})


def load_weights(run: Run, step: Step, name: str, device: torch.device) -> dict[str, Tensor]:
    """Read `name`.safetensors from the directory of `step` onto `device`."""
    return {key: torch.from_numpy(value).to(device) for key, value in run.read_weights(step, name).items()}


def load_model(run: Run, step: Step, config: Config, model_class: type[ModelT]) -> ModelT:
    """Load the Model that `step` saved, with the unmodulated field that a link step measured, if any.

    Raises CorruptFileError if the file is missing or incomplete.
    """
    setup = create_model_setup(run, config)
    try:
        state = load_weights(run, step, "model", setup.compute.device)
        if (link := run.link_step) and link.result and (field := link.result.unmodulated_field):
            state = add_unmodulated_field(FieldVAE.from_state(state, setup), complex(*field)).get_state()
        return model_class.from_state(state, setup)
    except KeyError as error:
        raise CorruptFileError(f"{run.get_path(step, 'model.safetensors')} is corrupt: it lacks {error}.") from error


class LoadedModel(NamedTuple):
    """A run's current Model, with the result of the calibration that fitted it."""

    calibration: CalibrationResult
    model: GridModel
    tracker: DeformationTracker | None  # of `model`, if that supports tracking and has converged


def load_calibrated_model(run: Run, config: Config, *, allow_missing_deformations: bool = False) -> LoadedModel:
    """Load the Model of the run's latest calibration, at the deformation state that the run last stored.

    With `allow_missing_deformations`, a corrupt deformation file adds a warning to `run` instead of raising
    CorruptFileError. Set it in steps that measure the fiber's state themselves. Raises LabError if there is no Model.
    """
    if not (latest := run.find_latest_calibration()) or not run.manifest.bench:
        reason = "its calibration did not converge or was stopped. Calibrate first."
        if run.manifest.imported:
            reason = "its import did not finish. Refit the run, or import again."
        raise LabError(f"{run.directory} has no Model: {reason}")
    step, result = latest
    is_tracked = MODELS[result.model].supports_tracking and result.converged
    try:
        tracker = DeformationTracker(load_model(run, step, config, FieldVAE)) if is_tracked else None
        model = tracker.model if tracker else load_model(run, step, config, MODELS[result.model].load_class())
    except CorruptFileError as error:
        raise CorruptFileError(f"{error} Refit the run to rebuild the Model from its frames.") from error
    if (link := run.link_step) and link.result:  # an import does not include the bench's noise and hot pixels
        result = result.model_copy(update={"repeatability": link.result.repeatability})
        is_hot = torch.from_numpy(read_arrays(run.get_path(link, "hot.h5"), "hot")["hot"]).to(model.compute.device)
        model.binning = replace(model.binning, bad_pixels=model.binning.bad_pixels | is_hot)
    if tracker and (state := run.get_fiber_state()):
        try:
            deformations = [_load_deformation(run, key, tracker, step, config) for key in state.shapes]
        except CorruptFileError as error:
            message = f"{error} {DEFORMATIONS_LOST}"
            if not allow_missing_deformations:
                raise CorruptFileError(f"{message} Recover the run to learn the current one.") from error
            run.corruption_warnings[run.directory] = message
            return LoadedModel(result, model, tracker)
        for deformation in deformations:
            tracker.deformations.add_state(deformation, len(tracker.deformations) + 1)
        if run.find_current_state_step():
            tracker.set_latent(convert_latent_state(run, tracker, state.z), state.error)
        else:
            tracker.z = tracker.deformations.get_unit_latent(0)
    return LoadedModel(result, model, tracker)


def convert_latent_state(run: Run, tracker: DeformationTracker, weights: list[tuple[float, float]]) -> Tensor:
    """Return the complex latent state z of `tracker` for stored (real, imaginary) `weights`, which may predate a refit.

    Raises LabError if there are too few weights for the run's deformation states.
    """
    z, deformations = torch.view_as_complex(tracker.model.envelope.new_tensor(weights)), tracker.deformations
    calibrated_count = deformations.calibrated_count
    stored_count = len(weights) - (len(deformations) - calibrated_count)
    if stored_count < 1:
        raise LabError(f"The manifest of {run.directory} is corrupt: its z does not match its deformation states.")
    if stored_count == calibrated_count:
        return z
    # Only one of the two fits modelled a drift, so the calibration's weights are merged into one.
    return torch.cat([z[:stored_count].sum() * deformations.get_unit_latent(0)[:calibrated_count], z[stored_count:]])


def advise_field_model(model: GridModel) -> str:
    """Return the sentence that says how the run of `model` can get a field VAE."""
    if model.setup.amplitude:
        return "The field VAE needs phase inputs: calibrate a new run with those."
    return "Refit the run with the field VAE (refit --model field)."


def list_model_warnings(calibration: CalibrationResult, tracker: DeformationTracker | None) -> list[str]:
    """Return the reasons for which the Model's predictions cannot be trusted."""
    if not calibration.converged:
        return ["The calibration did not converge, so this prediction is unreliable."]
    if tracker and tracker.is_provisional:
        return ["The last recovery did not converge, so this prediction is unreliable. Recover the run."]
    return []


def load_tracker(run: Run, config: Config) -> tuple[CalibrationResult, DeformationTracker]:
    """Load the run's calibration result and tracker. Raises LabError if its Model cannot be tracked."""
    calibration, model, tracker = load_calibrated_model(run, config, allow_missing_deformations=True)
    if not MODELS[calibration.model].supports_tracking:
        name, advice = MODELS[calibration.model].name, advise_field_model(model)
        raise LabError(f"Only the field VAE can track a moving fiber, and this run has the {name}. {advice}")
    if not tracker:
        raise LabError(f"The calibration in {run.directory} did not converge. Finish it before tracking the fiber.")
    return calibration, tracker


def save_deformation(run: Run, step: Step, number: int, deformation: DeformationState) -> DeformationState:
    """Write `deformation` as file `number` of `step`, and return a copy that has its storage key."""
    # The key "doubt" is part of the stored format.
    matrices = {"matrix": split_complex(deformation.matrix), "doubt": split_complex(deformation.uncertainty_factor)}
    scalars = {"error": torch.tensor(deformation.error), "calibration": torch.tensor(run.get_calibration_step().number)}
    save_weights(run, step, f"shape-{number:03}", matrices | scalars)
    return replace(deformation, storage_key=(step.number, number))


def has_missing_deformations(run: Run, tracker: DeformationTracker) -> bool:
    """Return whether the run's fiber state lists deformations that could not be loaded into `tracker`."""
    is_any_loaded = any(deformation.storage_key for deformation in tracker.deformations.states)
    return bool((state := run.get_fiber_state()) and state.shapes and not is_any_loaded)


def save_fiber_state(run: Run, step: Step, tracker: DeformationTracker, error: float) -> None:
    """Store the deformations and z of `tracker`, and the Model's `error`, in `step`, unless there is only one state."""
    if len(tracker.deformations) == 1 and not has_missing_deformations(run, tracker):
        return
    storage_keys = [state.storage_key for state in tracker.deformations.states if state.storage_key]
    z = torch.view_as_real(tracker.z).tolist()
    step.state = FiberState(calibration=run.get_calibration_step().number, shapes=storage_keys, z=z, error=error)
    run.save()


def _load_deformation(
    run: Run, key: tuple[int, int], tracker: DeformationTracker, calibration: Step, config: Config
) -> DeformationState:
    """Load the deformation stored under `key` (step, number), expressed in the basis of the `calibration` step."""
    stored = load_weights(run, run.get_step(key[0]), f"shape-{key[1]:03}", tracker.model.compute.device)
    state = DeformationState(join_complex(stored["matrix"]), join_complex(stored["doubt"]), float(stored["error"]), key)
    if (step_number := int(stored["calibration"])) == calibration.number:
        return state
    return tracker.transform_to_current_basis(state, load_model(run, run.get_step(step_number), config, FieldVAE))


def read_probe_frames(run: Run, indices: NDArray[np.int64]) -> tuple[Real, Real, Real]:
    """Return the (K, h, w) masks, (K, H, W) frames and (K,) doses of the calibration probes with these `indices`."""
    probes: dict[int, tuple[Real, Real, float]] = {}
    for header in run.list_calibration_headers():
        if header.role == "probe" and np.isin(indices, header.index).any():
            block = read_block(header.path)
            rows = zip(block.masks, block.frames, block.exposure * block.gain, strict=True)
            probes |= dict(zip(block.index.tolist(), rows, strict=True))
    masks, frames, doses = map(np.stack, zip(*(probes[index] for index in indices.tolist()), strict=True))
    return masks, frames, doses


def create_unrolled_actor(run: Run, config: Config) -> UnrolledActor:
    """Return an untrained unrolled Actor, limited to the phases that the run's SLM can display."""
    assert run.manifest.bench
    step_count, max_phase = config.actor.unrolled_steps, run.manifest.bench.renderer.max_displayable_phase
    device = select_compute(config).device
    return UnrolledActor(step_count, config.control.light_weight, device, run.manifest.seed, max_phase)


def load_probes(run: Run, probes: ProbeDataset, monitor: Monitor) -> ProbeDataset:
    """Add the run's calibration blocks to `probes`, skipping corrupt files, and return `probes`."""
    headers, previous_path = run.list_calibration_headers(), None
    probes.void_ranges = list(run.manifest.bench.void_probes) if run.manifest.bench else []
    for position, header in enumerate(headers):
        monitor.report_progress("Reading the run", position / len(headers))
        follows_gap = previous_path and any(previous_path < path < header.path for path in run.corruption_warnings)
        if follows_gap and header.role == "reference" and probes.next_index <= REFERENCE_COUNT:
            probes.clear()  # the corrupt block may have restarted the probes after a bench correction
        if block := run.read_block_if_intact(header):
            probes.add_block(block)
            previous_path = header.path
    return probes
