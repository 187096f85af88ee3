"""Read and write a run directory. Only metadata is ever replaced, and reading executes no stored code."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import reduce
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeVar

import h5py
import numpy as np
import safetensors.numpy
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from app.atomic import TEMPORARY_FILE_PATTERN, make_write_error, write_atomically
from app.config.model_registry import MODELS
from app.config.schema import Config, ModelName
from app.errors import CorruptFileError, LabError
from app.files.formats import hdf5
from app.files.formats.hdf5 import Arrays, read_arrays, wrap_corruption_errors
from app.files.runs import index, manifest
from app.files.runs.index import MANIFEST_NAME, RunIndex, get_step_directory, is_run_directory, list_step_numbers
from app.files.runs.manifest import CalibrationResult, CalibrationStep, ControlStep, FiberState, LinkStep, Step
from app.files.runs.migrations import FRAME_BLOCK_DEFAULTS, upgrade_model_weights
from app.files.runs.storage_keys import FRAME_BLOCK_KEYS
from drivers.types import Real, Shape

LOCK_FILE_NAME = ".lock"
CHECKSUM_KEY, FRAMES_SKIPPED = "crc32", "its frames are left out"
LOCK_TIMEOUT_S = 0.3  # outlasts another process that takes the lock only to test it
IGNORED_NAMES = {LOCK_FILE_NAME, f".{MANIFEST_NAME}.tmp", ".DS_Store", "Thumbs.db", "desktop.ini"}
FrameRole = Literal["probe", "reference", "brightest", "target", "trial", "sweep", "speckle", "short", "long"]
StepT = TypeVar("StepT", bound=Step)


@dataclass(frozen=True)
class FrameBlock:
    """Consecutive frames of one role."""

    role: FrameRole
    round: int  # 0 outside control rounds
    index: NDArray[np.int64]  # (B,) probe or target indices; a reference has the index of the probe that it repeats
    masks: Real  # (B, h, w) radians, or amplitudes
    frames: Real  # (B, H, W) counts above dark
    exposure: Real  # (B,) exposure relative to the speckle exposure, times the laser power if it is metered
    gain: float  # the bench's brightness during this step, relative to the run's first frames
    dropped: int = 0  # additional frames that were exposed, and discarded as stale


@dataclass(frozen=True)
class BlockHeader:
    """The metadata of a stored `FrameBlock`, which is read without its frames."""

    path: Path
    role: FrameRole
    round: int
    index: NDArray[np.int64]
    dropped: int
    shape: Shape  # of a frame


class Run:
    """A run directory: its manifest, and the files in its step directories. See docs/run-directories.md."""

    def __init__(self, directory: Path) -> None:
        """Open `directory` for reading. Raises LabError if it is not a run."""
        self.directory = directory
        self.is_locked = False  # by this object, for writing
        self._headers: dict[Path, BlockHeader] = {}
        if not is_run_directory(directory):
            raise LabError(f"{directory} is not a run: it has no {MANIFEST_NAME}. Calibrating starts one.")
        self._index = RunIndex(directory)
        self.manifest = self._index.manifest
        self.corruption_warnings = self._index.warnings  # by path, for each corrupt or missing file

    @staticmethod
    @contextmanager
    def open_locked(directory: Path, *, seed_if_new: int | None = None) -> Iterator["Run"]:
        """Open `directory` for writing, under a file lock that excludes other writers.

        With `seed_if_new`, a missing or empty directory becomes a new run with that mask seed. Raises LabError if
        `directory` is not a run, or is locked.
        """
        if seed_if_new is None or is_run_directory(directory):
            Run(directory)
        elif directory.exists() and (
            directory.is_file() or {path.name for path in directory.iterdir()} - IGNORED_NAMES
        ):
            raise LabError(f"{directory} exists and is not a run. Choose a new or empty directory.")
        try:
            directory.mkdir(parents=True, exist_ok=True)
            lock = _acquire_lock(directory)
        except OSError as error:
            raise make_write_error(directory, error) from error
        with lock:
            if seed_if_new is not None and not is_run_directory(directory):
                index.write_metadata(directory / MANIFEST_NAME, manifest.Manifest(seed=seed_if_new))
            run = Run(directory)
            run.is_locked = True
            run._index.repair_manifest()
            for step in run.manifest.steps[-1:]:
                for temporary_path in run.get_path(step, "").glob(TEMPORARY_FILE_PATTERN):
                    with suppress(OSError):
                        temporary_path.unlink()
            yield run

    def require_unlocked(self) -> None:
        """Raise LabError if the run is locked. Call this before opening a bench, which the writer is probably using."""
        with suppress(OSError), _acquire_lock(self.directory):  # a read-only run cannot have a writer
            pass

    def save(self) -> None:
        """Write the step records and the manifest."""
        self._index.save()

    def list_steps(self, step_type: type[StepT]) -> list[StepT]:
        """Return the steps of `step_type`, oldest first."""
        return [step for step in self.manifest.steps if isinstance(step, step_type)]

    @property
    def is_retina(self) -> bool:
        """Whether this is a retina run. A run never has both fiber steps and retina steps."""
        return bool(self.list_steps(manifest.RetinaStep))

    @property
    def link_step(self) -> LinkStep | None:
        """The step in which a bench matched this imported run."""
        return next((step for step in reversed(self.list_steps(LinkStep)) if step.result), None)

    @property
    def needs_link(self) -> bool:
        """Whether the run was imported, and no bench has matched it yet."""
        return bool(self.manifest.imported) and not self.link_step

    def find_latest_calibration(self) -> tuple[CalibrationStep, CalibrationResult] | None:
        """Return the step and result of the latest calibration that produced a Model and kept it, or None."""
        steps = reversed(self.list_steps(CalibrationStep))
        step = next((step for step in steps if step.result and step.result.has_model and step.result.kept), None)
        return (step, step.result) if step and step.result else None

    def get_calibration_step(self) -> CalibrationStep:
        """Return the step of the Model in use. The run must have one."""
        latest = self.find_latest_calibration()
        assert latest
        return latest[0]

    def find_last_state_step(self, after: int = 0) -> Step | None:
        """Return the latest step with a stored fiber state and a number above `after`, or None."""
        return next((step for step in reversed(self.manifest.steps) if step.state and step.number > after), None)

    def get_fiber_state(self) -> FiberState | None:
        """Return the latest stored fiber state, or None."""
        return step.state if (step := self.find_last_state_step()) else None

    def find_current_state_step(self) -> Step | None:
        """Return the step whose fiber state applies to the Model in use, or None.

        A state stays valid after a refit, but not after a calibration adds probes.
        """
        step = self.find_last_state_step()
        if not (step and step.state and (latest := self.find_latest_calibration())):
            return None
        base_step, result = self.get_step(step.state.calibration), latest[1]
        base_result = base_step.result if isinstance(base_step, CalibrationStep) else None
        has_same_probes = base_result and base_result.probes == result.probes
        return step if has_same_probes and MODELS[result.model].supports_tracking and result.converged else None

    def get_step(self, number: int) -> Step:
        """Return the step `number`. Raises LabError if there is none."""
        for step in self.manifest.steps:
            if step.number == number:
                return step
        raise LabError(f"{self.directory / MANIFEST_NAME} is corrupt: its step {number} does not exist.")

    def get_model_name(self) -> ModelName | None:
        """Return the key of the Model that the run last acquired frames for or last kept, or None."""
        steps = self.list_steps(CalibrationStep)
        return steps[-1].model if steps else None

    def begin_step(self, step_type: type[StepT], config: Config, *, has_bench: bool = True, **fields: Any) -> StepT:
        """Append and save a step of `step_type` with `fields`. Record `config`, and its bench if `has_bench`."""
        used_numbers = [0, *list_step_numbers(self.directory), *(step.number for step in self.manifest.steps)]
        started = datetime.now().astimezone().isoformat(timespec="seconds")
        settings = config.model_dump(mode="json", exclude=None if has_bench else {"bench"})
        number = max(used_numbers) + 1
        step = step_type(number=number, started=started, software=version("fiberpilot"), config=settings, **fields)
        self.manifest.steps.append(step)  # type: ignore[arg-type]
        self.save()
        return step

    def get_path(self, step: Step, name: str) -> Path:
        """Return the path of the file `name` of `step`, or of the step's directory if `name` is empty."""
        return get_step_directory(self.directory, step.number) / name

    def write_block(self, step: Step, number: int, block: FrameBlock) -> None:
        """Write `block` as the frame block `number` of `step`, counting from 1."""
        self.write_arrays(step, f"frames-{number:06}", FRAME_BLOCK_KEYS.dump_record(block))

    @contextmanager
    def skip_if_corrupt(self, path: Path, consequence: str) -> Iterator[None]:
        """Turn a CorruptFileError for the optional file `path` into a warning that ends with `consequence`.

        The file is not modified.
        """
        try:
            yield
        except CorruptFileError:
            self.corruption_warnings[path] = f"{path} is {'corrupt' if path.exists() else 'missing'}, so {consequence}."

    def list_block_headers(self, step: Step) -> list[BlockHeader]:
        """Return the headers of the frame blocks of `step` in acquisition order, skipping corrupt or missing ones."""
        last = max(self.get_path(step, "").glob(f"frames-{'[0-9]' * 6}.h5"), default=None)
        block_count = int(last.stem[-6:]) if last else 0
        paths = [self.get_path(step, f"frames-{number + 1:06}.h5") for number in range(block_count)]
        for path in paths:
            if path not in self._headers:
                with self.skip_if_corrupt(path, FRAMES_SKIPPED):
                    self._headers[path] = _read_header(path)
        return [self._headers[path] for path in paths if path in self._headers]

    def read_block_if_intact(self, header: BlockHeader) -> FrameBlock | None:
        """Return the block of `header`, or record a warning and return None if its frames are corrupt."""
        with self.skip_if_corrupt(header.path, FRAMES_SKIPPED):
            return read_block(header.path)
        return None

    def list_target_headers(self, step: ControlStep) -> list[BlockHeader]:
        """Return the headers of the blocks of `step` that hold frames of targets."""
        return [header for header in self.list_block_headers(step) if header.role == "target"]

    def list_resumed_chain(self, step: ControlStep) -> list[ControlStep]:
        """Return the interrupted steps that `step` resumed, followed by `step`."""
        return [other for other in self.list_steps(ControlStep) if other.number in (*step.resumes, step.number)]

    def list_calibration_headers(self) -> list[BlockHeader]:
        """Return the headers of all valid calibration blocks, and record a warning for missing frames.

        Raises LabError if the Model was fitted to frames and none remains.
        """
        headers: list[BlockHeader] = []
        missing_count = 0
        for step in self.list_calibrations():
            headers += (blocks := self.list_block_headers(step))
            previous_missing_count, directory = missing_count, self.get_path(step, "")
            missing_count = max(missing_count, step.result.frames - self._count_frames(headers) if step.result else 0)
            has_warning = any(path.parent == directory for path in self.corruption_warnings)
            if missing_count > previous_missing_count and not has_warning:
                location = f"after {blocks[-1].path}" if blocks else f"of {directory}"
                consequence = f"{missing_count - previous_missing_count:,} frames are left out"
                self.corruption_warnings[directory] = f"The blocks {location} are missing, so {consequence}."
        if not headers and (latest := self.find_latest_calibration()) and latest[1].probes:
            raise LabError(f"{self.directory} has lost its calibration's frames. Restore them, or start a new run.")
        return headers

    def get_frame_shape(self) -> Shape | None:
        """Return the (H, W) of the run's frames, or None if it has none yet."""
        if imported := self.manifest.imported:
            return imported.frame_shape
        return next((header.shape for header in self.list_calibration_headers()), None)

    def has_probes_from(self, number: int) -> bool:
        """Return whether a stored probe has an index of `number` or higher."""
        headers = self.list_calibration_headers()
        return any(header.role == "probe" and header.index.max() >= number for header in headers)

    def count_calibration_frames(self) -> int:
        """Return the number of frames that calibrations exposed, including dropped frames and those for tuning."""
        return self._count_frames(self.list_calibration_headers())

    def _count_frames(self, headers: list[BlockHeader]) -> int:
        stored = sum(len(header.index) + header.dropped for header in headers)
        bench = self.manifest.bench
        return stored + (bench.tuning_frames if bench and not self.manifest.imported else 0)

    def read_tuning_array(self, name: Literal["dark", "flatness"]) -> Real | None:
        """Return the array `name` that was stored when the bench was tuned, or None."""
        if not (bench := self.manifest.bench):
            return None
        path = self.get_path(self.get_step(bench.tuned_in_step), f"{name}.h5")
        return read_arrays(path, name)[name] if path.exists() else None

    def list_calibrations(self) -> list[CalibrationStep]:
        """Return the calibration steps whose frames count, oldest first."""
        bench, imported = self.manifest.bench, self.manifest.imported
        first = imported.step if imported else bench and bench.tuned_in_step
        return [step for step in self.list_steps(CalibrationStep) if first and step.number >= first]

    @contextmanager
    def create_hdf5(self, step: Step, name: str) -> Iterator[h5py.File]:
        """Yield the new file `name`.h5 of `step`, which is written atomically."""
        with self._create_file(step, f"{name}.h5") as stream, hdf5.open_for_writing(stream) as file:
            yield file

    def write_arrays(self, step: Step, name: str, arrays: Mapping[str, Any]) -> None:
        """Write `arrays` as the datasets of the new file `name`.h5 of `step`."""
        with self.create_hdf5(step, name) as file:
            for key, values in arrays.items():
                hdf5.write_dataset(file, key, values)

    def write_weights(self, step: Step, name: str, weights: Arrays) -> None:
        """Write `weights` and their checksum to the new file `name`.safetensors of `step`."""
        weights = {key: value.copy(order="C") for key, value in weights.items()}
        with self._create_file(step, f"{name}.safetensors") as stream:
            stream.write(safetensors.numpy.save(weights | {CHECKSUM_KEY: np.array(_compute_checksum(weights))}))

    def read_weights(self, step: Step, name: str) -> Arrays:
        """Read `name`.safetensors of `step` in the current format. Raises CorruptFileError if it is corrupt."""
        path = self.get_path(step, f"{name}.safetensors")
        with wrap_corruption_errors(path):
            weights = safetensors.numpy.load(path.read_bytes())
            if CHECKSUM_KEY in weights and weights.pop(CHECKSUM_KEY) != _compute_checksum(weights):
                raise ValueError("its checksum is wrong")
        return upgrade_model_weights(weights) if name == "model" else weights

    def _create_file(self, step: Step, name: str) -> AbstractContextManager[BinaryIO]:
        if (path := self.get_path(step, name)).exists():
            raise LabError(f"{path} already exists, and a run's data is never overwritten. Repeat the command.")
        return write_atomically(path)


def _read_header(path: Path) -> BlockHeader:
    with hdf5.open_datasets(path, "role", "round", "index", "dropped", "frames") as datasets:
        dropped = datasets["dropped"][()] if "dropped" in datasets else FRAME_BLOCK_DEFAULTS["dropped"]
        _, height, width = datasets["frames"].shape
        role, round = datasets["role"].asstr()[()], int(datasets["round"][()])
        return BlockHeader(path, role, round, datasets["index"][()], int(dropped), (height, width))


def read_block(path: Path) -> FrameBlock:
    """Read the frame block at `path`. Raises CorruptFileError if it is missing or corrupt."""
    return FRAME_BLOCK_KEYS.load_record(FrameBlock, FRAME_BLOCK_DEFAULTS | read_arrays(path, *FRAME_BLOCK_KEYS))


def generate_run_path(name: str) -> Path:
    """Return an unused path under `runs/`, made of `name` and the current time."""
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    paths = (Path("runs", stem + (f"-{number}" if number > 1 else "")) for number in range(1, 1000))
    return next(path for path in paths if not path.exists())


def _compute_checksum(weights: Arrays) -> int:
    return reduce(lambda checksum, key: zlib.crc32(weights[key].tobytes(), checksum), sorted(weights), 0)


def _acquire_lock(directory: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(directory / LOCK_FILE_NAME).acquire(LOCK_TIMEOUT_S)
    except Timeout:
        raise LabError(f"{directory} is in use by another FiberPilot. Wait for it, or stop it.") from None
