"""Fit a Model to a run's probes, score it on held-out probes, and store it. No bench is needed."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import numpy as np
import torch

from app.config.model_registry import MODELS
from app.config.schema import Config, ModelName, resolve_training_defaults
from app.errors import CorruptFileError
from app.files import resource_limits
from app.files.runs.history import HeldOutSpeckle
from app.files.runs.manifest import CalibrationResult, CalibrationStep
from app.files.runs.store import Run
from app.procedures import checkpoints
from app.procedures.acquisition import fault_messages
from app.procedures.acquisition.probe_dataset import ProbeDataset, correct_for_noise
from app.procedures.calibration.latent_trace import record_latent_trace
from app.procedures.calibration.structure import describe_structure, estimate_phase_curve
from app.procedures.events import Monitor, Validated
from drivers.slm.panel.geometry import Panel
from models.core.compute import ProgressCallback, run_cancellable
from models.fiber.base import BinnedBatch, GridModel
from models.fiber.preprocessing.binning import Binning
from models.fiber.preprocessing.channel_statistics import compute_frame_factor, estimate_channels
from models.fiber.preprocessing.regions import estimate_modes_per_region
from models.fiber.transmission import probe_blocks
from models.fiber.transmission.adaptive_vae import MAX_REFINED_RANK, is_basis_affordable

# Empirical, on the emulator.
MIN_HELD_OUT_COUNT, MAX_HELD_OUT_COUNT = 12, 96  # probes that score a fit
MAX_DROPPED_FRACTION = 0.03  # of the probes: see `_drop_pilot`
MIN_PROBE_COUNT = 16  # for any fit
MIN_STABILITY = 0.5  # relative correlation of the last reference frame, below which a fit has not converged
MIN_WARM_START_SCORE = 0.75  # held-out correlation from which a Model is a better start than a cold one
MIN_EARLY_SCORE = 0.65  # from which a field VAE of few probes gives images within 0.03 of their limit
MAX_SPARSE_PROBES_PER_MODE = 2.3  # with more, the error is spread over all modes, and the Actor cannot avoid it
MAX_IMAGE_ERROR = 0.035  # with no goal, acquisition stops here: see `GridModel.estimate_image_error`
EndReason = Literal["goal", "plateau", "cap", "fault"]  # "cap" is the frame limit


def get_target_score(config: Config, model_name: ModelName) -> float:
    """Return the held-out correlation at which acquisition stops at the latest.

    A Model with its own Actor, like the dense VAE, only has to converge, because it keeps learning during control.
    """
    spec = MODELS[model_name]
    if spec.has_own_actor:
        return spec.load_class().MIN_CONVERGED_CORRELATION
    return config.calibration.goal or 1 - MAX_IMAGE_ERROR


class CalibrationTrainer:
    """Holds the probes and the Model of one calibration. `score` is the latest noise-corrected held-out correlation."""

    def __init__(self, run: Run, config: Config, model_name: ModelName, monitor: Monitor) -> None:
        self.run, self.config, self.model_name, self.monitor = run, config, model_name, monitor
        self.target_score = get_target_score(config, model_name)
        self.score, self.mode_count, self.channel_count = 0.0, 0, 1
        self.fitted_probe_count = 0  # probes that the Model has learned from
        self.probes = ProbeDataset(self._create_model)
        self._imported, self._held_out_rows = run.manifest.imported, list[int]()
        self._step_count = resolve_training_defaults(config, model_name).model_steps

    def load_warm_start(self) -> None:
        """Start from the run's stored Model, if it is of this type and scored at least MIN_WARM_START_SCORE."""
        if not (latest := self.run.find_latest_calibration()):
            return
        (step, result), spec = latest, MODELS[self.model_name]
        can_continue = result.model == self.model_name and spec.supports_warm_start
        if can_continue and (score := result.held_out_correlation or 0) >= MIN_WARM_START_SCORE:
            with self.run.skip_if_corrupt(self.run.get_path(step, "model.safetensors"), "the Model was fitted afresh"):
                self.probes = ProbeDataset(checkpoints.load_model(self.run, step, self.config, spec.load_class()))
                self.score, self.fitted_probe_count = score, result.probes

    @property
    def can_warm_start(self) -> bool:
        """Whether the next fit should continue from the current Model."""
        return self.score >= MIN_WARM_START_SCORE

    @property
    def has_reached_goal(self) -> bool:
        """Whether the score has reached its goal or, with none, more frames would hardly improve the images."""
        if self.score >= self.target_score:
            return True
        if self.config.calibration.goal or not self.score:
            return False
        model = self.probes.get_model()
        is_converged = self.score >= model.MIN_CONVERGED_CORRELATION
        max_sparse_count = MAX_SPARSE_PROBES_PER_MODE * self.mode_count * compute_frame_factor(self.channel_count)
        error = model.estimate_image_error(1 - self.score, has_unprobed_modes=len(self.probes) <= max_sparse_count)
        return is_converged and error <= MAX_IMAGE_ERROR

    def estimate_probe_counts(self) -> tuple[int, int]:
        """Return the minimum and the sufficient probe count for a fault-free bench. Raises NoSpeckleError."""
        model = self.probes.get_model()
        if not self.mode_count:
            speckle = model.setup.extract_speckle(self.probes.get_batch().frames)
            self.mode_count = estimate_modes_per_region(speckle, model.binning)
            if MODELS[self.model_name].has_output_basis:
                self.channel_count = estimate_channels(speckle, model.binning.pixel_area).strong_count
        counts = model.estimate_probe_counts(self.mode_count, model.input_count, model.setup.amplitude)
        minimum, sufficient = (int(count * compute_frame_factor(self.channel_count)) for count in counts)
        return minimum + MIN_HELD_OUT_COUNT, sufficient + MIN_HELD_OUT_COUNT

    def prepare_fit(self, count: int) -> Callable[[ProgressCallback], None]:
        """Return a function that fits the first `count` probes. It may run on another thread while more are added."""
        return self._prepare_batch_fit(self.probes.get_batch()[:count])

    def _prepare_batch_fit(self, batch: BinnedBatch) -> Callable[[ProgressCallback], None]:
        model, count = self.probes.get_model(), len(batch)
        is_warm, self.fitted_probe_count = self.can_warm_start and self.fitted_probe_count <= count, count
        model.drift, seed, batch = self.probes.compute_drift(), self.run.manifest.seed + count, self._drop_pilot(batch)
        return lambda progress: model.fit_probes(batch, seed, self._step_count, progress, warm=is_warm)

    def fit_model(self) -> None:
        """Fit all but the held-out probes, which are the newest ones, or a random sample of an imported recording."""
        progress = self.monitor.create_progress_callback(f"Fitting {len(self.probes)} random masks", "model")
        progress(0.0)
        if self._imported:
            training_rows, self._held_out_rows = split_recording(self.probes.get_batch().masks, self.run.manifest.seed)
            self._prepare_batch_fit(self._get_training_batch()[training_rows])(progress)
        else:
            self.prepare_fit(len(self.probes) - min(MIN_HELD_OUT_COUNT, len(self.probes) // 4))(progress)

    def score_held_out(self, frame_count: int) -> float:
        """Score the last fit on the probes that it did not use, emit Validated with `frame_count`, and return `score`.

        The Model also uses those probes to select its refinement.
        """
        batch, model, rows = self._get_training_batch(), self.probes.get_model(), self._held_out_rows
        held_out = batch[rows] if self._imported else batch[self.fitted_probe_count :][-MAX_HELD_OUT_COUNT:]
        progress = self.monitor.create_progress_callback("Testing the Model's assumptions", "model")
        model.select_refinement(held_out, self.run.manifest.seed, progress)
        self.score = correct_for_noise(model.score_prediction(held_out), self.probes.compute_repeatability())
        predicted = model.predict_measurement(held_out[-1:])[0]
        images = predicted, held_out.frames[-1], model.compute_pixel_correlation(held_out)
        speckle = HeldOutSpeckle(*(image.cpu().numpy().copy() for image in images))
        self.monitor.emit(Validated(frame_count, self.score, speckle))
        return self.score

    def finish_step(self, step: CalibrationStep, end_reason: EndReason) -> CalibrationResult:
        """Fit all probes and save the Model in `step`, unless it is worse than the stored one. Store the result."""
        if self.is_worse_than_stored():
            step.result = self.create_result(end_reason, self.list_failure_causes(), is_kept=False)
            self.run.save()
            return step.result
        model = self.probes.get_model()
        model.set_probes(self._drop_pilot(self._get_training_batch()))
        model.drift = self.probes.compute_drift()
        progress = self.monitor.create_progress_callback("Fitting the held-out frames too", "model")
        model.fit((self._step_count + 1) // 2, progress)
        model.error = min(max(1 - self.score, 0.01), 1)
        checkpoints.save_weights(self.run, step, "model", model.get_state())
        if self._imported and not self.run.link_step:
            assert self.run.manifest.bench
            # The curve estimated from the recording is stored, so that exported masks are corrected for it.
            self.run.manifest.bench.renderer = Panel(curve=estimate_phase_curve(model))
        step.model, step.result = self.model_name, self.create_result(end_reason, self.list_failure_causes())
        record_latent_trace(self.run, step, self.probes)
        self.run.save()
        return step.result

    def fail_step(self, step: CalibrationStep, cause: str) -> CalibrationResult:
        """Store in `step`, and return, the result of a calibration that the bench fault `cause` ended."""
        self.score = 0.0
        step.result = self.create_result("fault", [cause])
        self.run.manifest.bench = None  # the next calibration then tunes the bench again
        self.run.save()
        return step.result

    def list_failure_causes(self) -> list[str]:
        """Return the probable causes if the Model has not converged, and an empty list if it has."""
        (min_count, sufficient_count), spec = self.estimate_probe_counts(), MODELS[self.model_name]
        probe_count = len(self.probes)
        # With few probes, the field VAE's error lies in unprobed directions, which it knows and the Actor avoids.
        is_converged_early = spec.has_output_basis and self.score >= MIN_EARLY_SCORE and probe_count < sufficient_count
        has_too_few_probes = spec.has_own_actor and not self.can_warm_start and 2 * probe_count < min_count
        is_converged = self.score >= self.probes.get_model().MIN_CONVERGED_CORRELATION and not has_too_few_probes
        is_stable = self.probes.compute_stability() >= MIN_STABILITY  # the fiber may have moved after the last probe
        if (is_converged or is_converged_early) and is_stable:
            return []
        is_imported = bool(self._imported)
        return fault_messages.list_failure_causes(self.probes, min_count, self.model_name, is_imported=is_imported)

    def is_worse_than_stored(self) -> bool:
        """Return whether the run should keep its stored, converged Model instead of this one.

        A Model of the same type with at least the same score always replaces it. Any other does so only if it has
        converged, and if its lower score is not due to lost frames while the stored Model is still readable.
        """
        if not (latest := self.run.find_latest_calibration()):
            return False
        stored = latest[1]
        is_improved = stored.model == self.model_name and self.score >= (stored.held_out_correlation or 0)
        if not stored.converged or is_improved:
            return False
        has_lost_frames = stored.model == self.model_name and len(self.probes) < stored.probes
        return bool(self.list_failure_causes()) or (has_lost_frames and self._can_read_model(latest[0]))

    def _can_read_model(self, step: CalibrationStep) -> bool:
        with suppress(CorruptFileError):
            return bool(self.run.read_weights(step, "model"))
        return False

    def create_result(self, end_reason: EndReason, causes: list[str], *, is_kept: bool = True) -> CalibrationResult:
        """Return the calibration's result, which has converged if `causes` is empty."""
        bench, frames, is_fault = self.run.manifest.bench, self.run.count_calibration_frames(), end_reason == "fault"
        assert bench
        imported, structure = self._imported, None
        if not is_fault:
            structure = describe_structure(self.probes.get_model(), self.probes.get_batch(), is_converged=not causes)
        return CalibrationResult(
            emulated=bench.emulated,
            model=self.model_name,
            converged=not causes,
            ended=end_reason,
            frames=frames,
            frames_per_input=frames / math.prod(bench.input_shape),
            probes=0 if is_fault else len(self.probes),
            held_out_correlation=self.score,
            repeatability=None if imported else 0.0 if is_fault else self.probes.compute_repeatability(),
            modes=self.mode_count,
            causes=causes,
            corrections=(imported or bench).corrections,
            steadiness=None if is_fault or imported else self.probes.compute_stability(),
            kept=is_kept,
            warnings=self.list_warnings(),
            source="recording" if imported else "bench",
            structure=structure,
            channels=1 if is_fault else self.probes.get_model().channel_count,
        )

    def list_warnings(self) -> list[str]:
        """Return the warnings about the import, corrupt files and dark frames of a recording."""
        warnings = [*(self._imported.warnings if self._imported else []), *self.run.corruption_warnings.values()]
        if self._imported and (dark_count := self.probes.dark_frame_count):
            warnings.append(f"{dark_count:,} frames have under a tenth of the typical intensity, and were left out.")
        return warnings

    def check_memory(self, probe_count: int) -> None:
        """Raise LabError if a fit of `probe_count` probes would not fit in memory."""
        model = self.probes.get_model()
        pixel_count = math.prod(model.binning.shape) * self.channel_count
        check_fit_memory(
            model.input_count,
            probe_count,
            pixel_count,
            self.model_name,
            self.mode_count,
            is_imported=bool(self._imported),
        )

    def _get_training_batch(self) -> BinnedBatch:
        """Return the probes. A recording's SLM is unchecked, so its batch has the previous masks, to fit a response."""
        return self.probes.get_batch().with_previous_masks() if self._imported else self.probes.get_batch()

    def _drop_pilot(self, batch: BinnedBatch) -> BinnedBatch:
        """Return `batch` without the unstructured first probes, if they are few. They slow a matrix-free fit by 40%."""
        pilot_count = self.run.manifest.first_structured_probe or 0
        return batch[pilot_count:] if pilot_count <= MAX_DROPPED_FRACTION * len(batch) else batch

    def _create_model(self, frames: list[torch.Tensor]) -> GridModel:
        """Estimate the binning from the (1, H, W) pilot `frames`, and return an unfitted Model that uses it."""
        full_scale = self._imported.full_scale if self._imported else None
        setup = checkpoints.create_model_setup(self.run, self.config, full_scale)
        dark = None if self.run.link_step else self.run.read_tuning_array("dark")
        dark_frame = None if dark is None else torch.from_numpy(dark).to(setup.compute.device)
        progress = self.monitor.create_progress_callback("Finding the core", "model")
        frames = [frame.to(setup.compute.device) for frame in frames]
        speckle = setup.extract_speckle(torch.cat(frames)) if setup.amplitude else frames
        binning = run_cancellable(lambda: Binning.from_speckle(speckle, dark_frame), progress)
        return MODELS[self.model_name].load_class()(binning, setup)


def split_recording(masks: torch.Tensor, seed: int) -> tuple[list[int], list[int]]:
    """Return the rows of (K, h, w) `masks` to train on, and a random sample to hold out. No mask is in both.

    The last frames are unsuitable, because a phase-stepping series ends with patterns that no earlier one predicts.
    """
    groups = masks.flatten(1).unique(dim=0, return_inverse=True)[1].cpu().numpy()
    group_count = int(groups.max()) + 1
    count = min(max(MIN_HELD_OUT_COUNT, group_count // 8), MAX_HELD_OUT_COUNT, group_count // 4)
    selected = np.random.default_rng(seed).choice(group_count, count, replace=False)
    first_rows = np.unique(groups, return_index=True)[1]
    return np.flatnonzero(~np.isin(groups, selected)).tolist(), np.sort(first_rows[selected]).tolist()


def is_matrix_free(model_name: ModelName, mode_count: int, input_count: int) -> bool:
    """Return whether the fiber is so large that a calibration structures its probes, for the matrix-free fit."""
    uses_basis = MODELS[model_name].has_output_basis and is_basis_affordable(mode_count, input_count)
    return uses_basis and min(mode_count, input_count) >= probe_blocks.MIN_STRUCTURED_MODES


def estimate_fit_bytes(
    input_count: int,
    frame_count: int,
    pixel_count: int,
    model_name: ModelName,
    mode_count: int,
    *,
    is_imported: bool = False,
) -> int:
    """Return the peak memory of a fit on a grid of `pixel_count` pixels. The factors are rough estimates.

    A calibration's own probes allow the matrix-free fit, but those of a recording, with `is_imported`, may not.
    """
    uses_basis = MODELS[model_name].has_output_basis and is_basis_affordable(mode_count, input_count)
    weight_bytes = 30 * input_count * (mode_count if uses_basis else 2 * pixel_count)
    is_exact = is_imported or not is_matrix_free(model_name, mode_count or input_count, input_count)
    is_decomposed = is_exact or min(frame_count, input_count) <= MAX_REFINED_RANK
    return frame_count * ((96 if is_decomposed else 8) * input_count + 16 * pixel_count) + weight_bytes


def check_fit_memory(
    input_count: int,
    frame_count: int,
    pixel_count: int = 0,
    model_name: ModelName = "field",
    mode_count: int = 0,
    *,
    is_imported: bool = False,
) -> None:
    """Raise LabError if the fit would exceed this computer's memory. A size that is not yet known is 0."""
    job = f"Fitting {input_count:,} inputs{f' to {frame_count:,} frames' if frame_count else ''}"
    byte_count = estimate_fit_bytes(
        input_count, frame_count, pixel_count, model_name, mode_count, is_imported=is_imported
    )
    resource_limits.check_total_memory(byte_count, job, "Use fewer frames, or larger macro-pixels.")
