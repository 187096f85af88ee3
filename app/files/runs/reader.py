"""Read a run's plots, scores and images. This needs neither a bench nor torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from app.errors import CorruptFileError, LabError
from app.files.formats.hdf5 import Arrays, read_arrays
from app.files.runs import manifest
from app.files.runs.event_log import EventLog, read_log
from app.files.runs.history import TrainingHistory, create_calibration_plots, create_control_plots
from app.files.runs.latent_embedding import create_embedding_plot
from app.files.runs.latent_trace import LatentTrace
from app.files.runs.manifest import CalibrationResult, CalibrationStep, ControlResult, ControlStep, HoldStep, MaskStep
from app.files.runs.plot_data import Plot
from app.files.runs.retina_reader import EMPTY_RETINA_PLOTS, RetinaStepReader
from app.files.runs.store import Run
from app.files.runs.validity import find_mask_staleness
from drivers.types import Real

SCORE_KEYS = ("measured_correlation", "predicted_correlation", "light_share", "saturated_pixels")
MaskResult = ControlResult | manifest.SolveResult


@dataclass(frozen=True)
class TargetCapture:
    """One target in one round. The mask is (h, w). The other arrays are (H, W), in camera pixels."""

    target: Real
    mask: Real
    predicted: Real | None  # not stored by version 0.3 or earlier
    frame: Real | None  # None for a solve step, whose masks were not displayed
    exposure: float  # relative to the speckle exposure


class RunReader:
    """A read-only view of a run, as `Lab.open` returns it. The manifest is read once, and other files on demand."""

    def __init__(self, directory: Path) -> None:
        self.run = Run(directory)
        self.directory, self.manifest = directory, self.run.manifest
        self.run_type: RunType = RetinaRunType(self) if self.run.is_retina else FiberRunType(self)
        # step -> (round, target) -> (file, row)
        self._frame_locations: dict[int, dict[tuple[int, int], tuple[Path, int]]] = {}

    @property
    def is_emulated(self) -> bool:
        """Whether the results come from an emulator or a fitted proxy, and not from a measurement."""
        return self.run_type.is_emulated()

    @property
    def calibration(self) -> CalibrationResult | None:
        """The calibration result of the Model in use, or None."""
        latest = self.run.find_latest_calibration()
        return latest[1] if latest else None

    @property
    def control_steps(self) -> list[ControlStep]:
        """The control steps that finished a round."""
        return [step for step in self.run.list_steps(ControlStep) if step.result]

    @property
    def mask_steps(self) -> list[MaskStep]:
        """The control and solve steps that have masks."""
        return [step for step in self.manifest.steps if isinstance(step, MaskStep) and step.result]

    @property
    def hold_steps(self) -> list[HoldStep]:
        """The hold steps that displayed their image."""
        return [step for step in self.run.list_steps(HoldStep) if step.result]

    @property
    def retina_steps(self) -> list[manifest.RetinaStep]:
        """The retina steps that finished a round."""
        return [step for step in self.run.list_steps(manifest.RetinaStep) if step.result]

    def log(self, hold: int | None = None) -> EventLog:
        """Return the run's notes and latent path, with the cycles of the step `hold`, by default the latest hold."""
        return read_log(self.run, next((step for step in self.hold_steps[::-1] if hold in (None, step.number)), None))

    def embedding(self, step: int | None = None) -> Plot:
        """Return a 2-D t-SNE embedding of the latent samples of `step`, by default the latest. It takes seconds."""
        return self.run_type.create_embedding(step)

    def retina(self, number: int | None = None) -> RetinaStepReader:
        """Return the retina step `number`, by default the latest that finished a round. Raises LabError if none did."""
        if not self.retina_steps:
            raise LabError(f"{self.directory} has no reduced stimuli: no retina step in it finished a round.")
        for step in reversed(self.retina_steps):
            if step.result and number in (None, step.number):
                return RetinaStepReader(self.run, step, step.result)
        valid_numbers = ", ".join(str(step.number) for step in self.retina_steps)
        raise LabError(f"Step {number} has no reduced stimuli. Set --step to one of: {valid_numbers}.")

    def control(self, number: int | None = None) -> tuple[ControlStep, ControlResult]:
        """Return the control step `number`, by default the latest, and its result. Raises LabError if it has none."""
        step, result = self._find_masks(self.run.list_steps(ControlStep), number)
        assert isinstance(step, ControlStep)
        assert isinstance(result, ControlResult)
        return step, result

    def get_mask_step(self, number: int | None = None) -> tuple[MaskStep, MaskResult]:
        """Return a control or solve step by its `number`, or else the latest, with its result."""
        steps = [step for step in self.manifest.steps if isinstance(step, MaskStep)]
        return self._find_masks([step for step in steps if step.result or step.kind == "control"], number)

    def get_masks(self, number: int | None = None) -> Real:
        """Return the (T, h, w) best masks of the step `number`, or of the latest, as `export` writes them."""
        step, result = self.get_mask_step(number)
        assert self.manifest.bench
        return self.manifest.bench.renderer.convert_to_arrays(self.read_round_masks(step, result.round))

    def _find_masks(self, steps: Sequence[MaskStep], number: int | None) -> tuple[MaskStep, MaskResult]:
        valid_numbers = ", ".join(str(step.number) for step in steps if step.result)
        if not valid_numbers or not self.manifest.bench:
            raise LabError(f"{self.directory} has no masks yet. Run control or solve first.")
        matches = [step for step in steps if number in (None, step.number)]
        if not matches or not (result := matches[-1].result):
            subject = "The latest control step finished no round, so it" if number is None else f"Step {number}"
            raise LabError(f"{subject} has no masks. Set --step to one of: {valid_numbers}.")
        return matches[-1], result

    def find_mask_staleness(self, step: MaskStep) -> str | None:
        """Return a message if the fiber is known to have moved since the masks of `step` were computed, or None."""
        return find_mask_staleness(self.run, step)

    def resolve_control_number(self, number: int | None) -> int | None:
        """Return `number`, or if it is None, that of the latest control step that finished a round.

        Returns None if there is no such step, or if `number` is a solve step, which has no rounds.
        """
        if any(step.number == number for step in self.run.list_steps(manifest.SolveStep)):
            return None
        return self.control_steps[-1].number if number is None and self.control_steps else number

    def find_control_result(self, number: int | None = None) -> ControlResult | None:
        """Return the result of the step that `resolve_control_number` selects for `number`, or None."""
        return None if (number := self.resolve_control_number(number)) is None else self.control(number)[1]

    def read_calibration_history(self, before: int | None = None) -> TrainingHistory:
        """Return the joined history of the calibrations that produced the Model, up to but excluding step `before`."""
        steps = self.run.list_calibrations() if self.manifest.bench else self.run.list_steps(CalibrationStep)[-1:]
        steps = [step for step in steps if step.number < (before or np.inf)]
        history = TrainingHistory()
        for step in steps:
            if step.model == steps[-1].model and (not step.result or step.result.kept):
                step_history = TrainingHistory.load(self.run, step)
                if (result := step.result) and result.probes and not step_history.held_out:
                    step_history.held_out = [(result.frames, result.held_out_correlation or 0.0)]
                history += step_history
        return history

    def read_latent_trace(self) -> LatentTrace | None:
        """Return z for the frames of the calibration in use, or None if it stored none."""
        latest = self.run.find_latest_calibration()
        return LatentTrace.load(self.run, latest[0]) if latest else None

    def read_histories(self, step: int | None) -> tuple[TrainingHistory, TrainingHistory]:
        """Return the calibration history before control step `step`, and that step's history (empty for None)."""
        step_history = TrainingHistory.load(self.run, self.get_mask_step(step)[0]) if step else TrainingHistory()
        return self.read_calibration_history(step), step_history

    def plots(self, step: int | None = None) -> list[Plot]:
        """Return six plots for `step`, by default the latest that finished a round.

        For a fiber, three are of the calibration and three of the control step.
        """
        return self.run_type.create_plots(step)

    def scores(self, step: MaskStep, round: int) -> Arrays:
        """Return the (T,) arrays `names`, `held_out` and those in `SCORE_KEYS` for one `round` of `step`.

        A solve step has `predicted_correlation` as its only score. Rounds count from 1.
        """
        metadata = read_arrays(self.run.get_path(step, "targets.h5"), "names", "held_out")
        keys = SCORE_KEYS if isinstance(step, ControlStep) else ("predicted_correlation",)
        return metadata | read_arrays(self._get_round_path(step, round), *keys)

    def read_round_masks(self, step: MaskStep, round: int) -> Real:
        """Return the (T, h, w) masks of one `round` of `step`, as stored."""
        return read_arrays(self._get_round_path(step, round), "masks")["masks"]

    def read_displayed_masks(self, step: ControlStep, round: int, targets: Sequence[int]) -> tuple[Real, Real]:
        """Return the (T, h, w) masks and (T,) exposures with which one `round` of `step` measured `targets`.

        Raises CorruptFileError if a frame is missing.
        """
        locations = [self._find_frame(step, round, target) for target in targets]
        blocks = {path: read_arrays(path, "masks", "exposure") for path in dict(locations)}
        masks, exposures = (
            np.stack([blocks[path][key][row] for path, row in locations]) for key in ("masks", "exposure")
        )
        if step.resumes:  # an interrupted step's frame may be of another mask, if this step's own is missing
            span = slice(min(targets), max(targets) + 1)
            planned = read_arrays(self._get_round_path(step, round), "masks", row=span)["masks"]
            for target, mask in zip(targets, masks, strict=True):
                if not np.array_equal(planned[target - span.start], mask):
                    raise self._create_missing_frame_error(step, round, target)
        return masks, exposures

    def shot(self, step: MaskStep, round: int, target: int) -> TargetCapture:
        """Return the target, mask, predicted frame and camera frame of index `target` in one `round` of `step`.

        Raises CorruptFileError if the frame is missing.
        """
        if isinstance(step, ControlStep):
            (mask,), (exposure,) = self.read_displayed_masks(step, round, [target])
            path, row = self._find_frame(step, round, target)
            arrays = read_arrays(path, "frames", row=row) | {"masks": mask, "exposure": exposure}
        else:
            arrays = read_arrays(self._get_round_path(step, round), "masks", row=target) | {"exposure": np.ones(())}
        target_image = read_arrays(self.run.get_path(step, "targets.h5"), "targets", row=target)["targets"]
        predicted = None
        if (path := self.run.get_path(step, f"predicted-{round:03}.h5")).exists():
            with self.run.skip_if_corrupt(path, "no prediction is drawn"):
                grid, axes = read_arrays(path, "predicted", row=target), read_arrays(path, "rows", "columns")
                predicted = axes["rows"].T @ grid["predicted"] @ axes["columns"] * arrays["exposure"]
        return TargetCapture(target_image, arrays["masks"], predicted, arrays.get("frames"), float(arrays["exposure"]))

    def read_speckle_frame(self) -> Real | None:
        """Return the last (H, W) frame of the calibration, or None."""
        blocks = self.run.list_calibration_headers()
        return read_arrays(blocks[-1].path, "frames", row=-1)["frames"] if blocks else None

    def _get_round_path(self, step: MaskStep, round: int) -> Path:
        return self.run.get_path(step, f"round-{round:03}.h5")

    def _find_frame(self, step: ControlStep, round: int, target: int) -> tuple[Path, int]:
        if step.number not in self._frame_locations:
            self._frame_locations[step.number] = {
                (header.round, number): (header.path, row)
                for source_step in self.run.list_resumed_chain(step)  # a later frame overrides an earlier one
                for header in self.run.list_target_headers(source_step)
                for row, number in enumerate(header.index.tolist())
            }
        if (round, target) not in self._frame_locations[step.number]:
            raise self._create_missing_frame_error(step, round, target)
        return self._frame_locations[step.number][round, target]

    def _create_missing_frame_error(self, step: ControlStep, round: int, target: int) -> CorruptFileError:
        message = f"Step {step.number} of {self.directory} has no frame of target {target} in round {round}."
        return CorruptFileError(" ".join([message, *self.run.corruption_warnings.values()]))


class RunType(Protocol):
    """The data that depends on whether a run is of a fiber or of a retina. `RunPresenter` covers its presentation."""

    default_export: str  # what `Lab.export` writes if `what` is None

    def is_emulated(self) -> bool:
        """Return whether the run's results were computed without a measurement."""

    def create_plots(self, step_number: int | None) -> list[Plot]:
        """Return the six plots of a step, by default the latest that finished a round."""

    def create_embedding(self, step_number: int | None) -> Plot:
        """Return the embedding of a step's latent samples, which is empty if there are none."""


@dataclass
class FiberRunType:
    """The `RunType` of calibration, control, tracking and imaging runs."""

    reader: RunReader
    default_export = "masks"

    def is_emulated(self) -> bool:
        bench, steps = self.reader.manifest.bench, self.reader.manifest.steps
        return bench.emulated if bench else any(step.result.emulated for step in steps if step.result)

    def create_plots(self, step_number: int | None) -> list[Plot]:
        result = self.reader.find_control_result(step_number)
        histories = self.reader.read_histories(self.reader.resolve_control_number(step_number))
        control_plots = create_control_plots(*histories, result.rounds if result else [])
        return create_calibration_plots(self.reader.read_calibration_history()) + control_plots

    def create_embedding(self, step_number: int | None) -> Plot:
        samples = {}
        if (step_number := self.reader.resolve_control_number(step_number)) is not None:
            step, result = self.reader.control(step_number)
            for scores in result.rounds:
                if (path := self.reader.run.get_path(step, f"latent-{scores.round:03}.h5")).exists():
                    samples[f"round {scores.round}"] = read_arrays(path, "latent")["latent"]
        return create_embedding_plot(samples)


@dataclass
class RetinaRunType:
    """The `RunType` of retina runs."""

    reader: RunReader
    default_export = "stimuli"

    def is_emulated(self) -> bool:
        return True

    def create_plots(self, step_number: int | None) -> list[Plot]:
        return self.reader.retina(step_number).create_plots() if self.reader.retina_steps else EMPTY_RETINA_PLOTS

    def create_embedding(self, step_number: int | None) -> Plot:
        reader = self.reader
        return reader.retina(step_number).create_embedding() if reader.retina_steps else create_embedding_plot({})
