"""Storage of imaging steps: patterns, detector readings, reconstructions, and pairs of short and long exposures."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from app.errors import LabError
from app.files.formats.hdf5 import read_arrays
from app.files.formats.patterns import BinnedPatterns, PatternGrid
from app.files.runs.manifest import ImageStep, PairsStep
from app.files.runs.storage_keys import PATTERN_GRID_KEYS, RECONSTRUCTION_KEYS
from app.files.runs.store import FrameBlock, Run, read_block
from drivers.types import Real

MIN_RELATIVE_INTENSITY = 0.02  # of the mean speckle intensity, below which a frame counts as dark
HOT_PIXEL_SIGMAS = 8  # robust standard deviations above the dark frame's median


@dataclass(frozen=True)
class Acquisition:
    """The M patterns of an imaging step, and the detector's readings of the sample."""

    patterns: BinnedPatterns
    signal: NDArray[np.float64]  # (M,)
    repeats: NDArray[np.float64]  # later readings of the first few patterns
    saturated_fraction: float = 0  # of the readings, whose frames had saturated speckle grains
    truth: Real | None = None  # (H, W) the emulator's sample


@dataclass(frozen=True)
class ReconstructionImages:
    """A reconstruction's (H, W) images and its held-out signals. None if the method or bench gives no such image."""

    mean: Real
    variance: Real
    background: Real | None
    truth: Real | None
    held_out_measured: Real
    held_out_predicted: Real

    def to_arrays(self) -> dict[str, Real]:
        """Return the arrays that are not None, by stored key."""
        return {key: array for key, array in RECONSTRUCTION_KEYS.dump_record(self).items() if array is not None}


def write_patterns(run: Run, step: ImageStep, patterns: BinnedPatterns, masks: Real, truth: Real | None) -> None:
    """Write the `patterns` of `step`, their `masks`, and the emulator's sample `truth` if there is one."""
    arrays = {"patterns": patterns.values, "masks": masks, "truth": np.zeros(0) if truth is None else truth}
    run.write_arrays(step, "patterns", arrays | PATTERN_GRID_KEYS.dump_record(patterns.grid))


def write_readings(run: Run, step: ImageStep, start_index: int, signal: list[float], saturated: list[bool]) -> None:
    """Write a block of detector readings and their saturation flags, starting at reading `start_index`."""
    arrays = {"first": start_index, "signal": signal, "saturated": saturated}
    run.write_arrays(step, f"readings-{start_index:06}", arrays)


def list_acquired_steps(run: Run) -> list[ImageStep]:
    """Return the imaging steps that have readings, including stopped ones."""
    return [step for step in run.list_steps(ImageStep) if any(run.get_path(step, "").glob("readings-*.h5"))]


def find_image_step(run: Run, number: int | None) -> ImageStep:
    """Return the imaging step `number`, or the latest if it is None. Raises LabError if there is none.

    A finished step counts even if its readings are missing, so that an earlier sample is never mistaken for it.
    """
    acquired_numbers = {step.number for step in list_acquired_steps(run)}
    if not (steps := [step for step in run.list_steps(ImageStep) if step.result or step.number in acquired_numbers]):
        raise LabError(f"{run.directory} has no readings of a sample yet. Measure one first.")
    if not (matches := [step for step in steps if number in (None, step.number)]):
        numbers = ", ".join(str(step.number) for step in steps)
        raise LabError(f"Step {number} has no readings of a sample. Set --step to one of: {numbers}.")
    return matches[-1]


def read_grid(run: Run, step: ImageStep) -> PatternGrid:
    """Read the pixel grid of the patterns of `step`."""
    stored = read_arrays(run.get_path(step, "patterns.h5"), *PATTERN_GRID_KEYS)
    values = {key: tuple(array.tolist()) if array.ndim else int(array) for key, array in stored.items()}
    return PATTERN_GRID_KEYS.load_record(PatternGrid, values)


def read_acquisition(run: Run, step: ImageStep) -> Acquisition:
    """Read the patterns and readings of `step`, up to the first corrupt block.

    Raises LabError if the first block is corrupt, or if there is a gap between blocks.
    """
    stored = read_arrays(run.get_path(step, "patterns.h5"), "patterns", "truth")
    signal, saturated_count = list[float](), 0
    for path in sorted(run.get_path(step, "").glob("readings-*.h5")):
        block = None
        with run.skip_if_corrupt(path, "its readings and the later ones are left out"):
            block = read_arrays(path, "first", "signal", "saturated")
        if not block and signal:
            break
        if not block or block["first"] != len(signal):
            raise LabError(f"Readings up to {path} are missing or corrupt. Restore them, or measure the sample again.")
        signal, saturated_count = signal + block["signal"].tolist(), saturated_count + int(block["saturated"].sum())
    else:
        if step.result and len(signal) < step.result.patterns:
            path = run.get_path(step, f"readings-{len(signal):06}.h5")
            if not signal:
                raise LabError(f"{path} is missing. Restore it, or measure the sample again.")
            run.corruption_warnings[path] = f"{path} is missing, so its readings and the later ones are left out."
    patterns = BinnedPatterns(stored["patterns"][: len(signal)], read_grid(run, step))
    readings, repeats = np.split(np.array(signal), [len(patterns.values)])
    truth = stored["truth"] if stored["truth"].size else None
    return Acquisition(patterns, readings, repeats, saturated_count / max(len(signal), 1), truth)


def write_reconstruction(run: Run, step: ImageStep, images: ReconstructionImages) -> None:
    """Write `images` to image.h5 of `step`. None is stored as an empty array."""
    run.write_arrays(step, "image", dict.fromkeys(RECONSTRUCTION_KEYS, np.zeros(0)) | images.to_arrays())


def read_reconstruction(run: Run, step: ImageStep) -> ReconstructionImages:
    """Read the images that `write_reconstruction` stored for `step`."""
    stored = read_arrays(run.get_path(step, "image.h5"), *RECONSTRUCTION_KEYS)
    values = {key: array if array.size else None for key, array in stored.items()}
    return RECONSTRUCTION_KEYS.load_record(ReconstructionImages, values)


def list_pairs_steps(run: Run) -> list[PairsStep]:
    """Return the steps that recorded exposure pairs, including stopped ones."""
    steps = run.list_steps(PairsStep)
    return [step for step in steps if step.result or run.get_path(step, "frames-000002.h5").exists()]


def create_illumination_test(run: Run) -> Callable[[FrameBlock], list[bool]]:
    """Return a function that flags the illuminated frames of a block, relative to the run's first block.

    Short exposures are too noisy to test, and always count as illuminated.
    """
    assert run.manifest.bench
    headers = run.list_block_headers(run.link_step) if run.link_step else run.list_calibration_headers()
    first_block, floor = read_block(headers[0].path), -0.02 * run.manifest.bench.full_scale

    def compute_intensity(block: FrameBlock) -> Real:
        return np.asarray(block.frames.clip(min=floor).sum((1, 2)) / block.exposure)

    threshold = MIN_RELATIVE_INTENSITY * float(compute_intensity(first_block).mean())
    return lambda block: [block.role == "short" or value >= threshold for value in compute_intensity(block).tolist()]


def read_exposure_pairs(run: Run) -> tuple[Real, Real]:
    """Return the (N, H, W) short and long exposures of the latest step that recorded pairs.

    Hot pixels are interpolated, as the run's dark frame corrects them only at the speckle exposure. Each corrupt block,
    and the number of lost pairs, is recorded in `run.corruption_warnings`.
    """
    from scipy.ndimage import median_filter

    if not (steps := list_pairs_steps(run)):
        raise LabError(f"{run.directory} has no pairs of exposures. Record some first.")
    frames: dict[str, dict[int, Real]] = {"short": {}, "long": {}}
    find_illuminated = create_illumination_test(run)
    for block in filter(None, map(run.read_block_if_intact, run.list_block_headers(steps[-1]))):
        indexed_frames = zip(block.index.tolist(), block.frames, strict=True)
        frames[block.role] |= dict(compress(indexed_frames, find_illuminated(block)))
    if not (paired_indices := sorted(frames["short"].keys() & frames["long"].keys())):
        raise LabError(f"Step {steps[-1].number} of {run.directory} has no whole pair with light. Record some again.")
    if (result := steps[-1].result) and len(paired_indices) < result.pairs:
        directory = run.get_path(steps[-1], "")
        warning = f"Only {len(paired_indices):,} of the {result.pairs:,} pairs in {directory} are intact and used."
        run.corruption_warnings[directory] = warning
    short, long = (np.stack([frames[role][index] for index in paired_indices]) for role in ("short", "long"))
    if (dark := run.read_tuning_array("dark")) is not None and dark.size > 1:
        excess = dark - np.median(dark)
        hot_mask = excess > HOT_PIXEL_SIGMAS * 1.5 * max(float(np.median(np.abs(excess))), 0.5)
        for stack in (short, long) if hot_mask.any() else ():
            stack[:, hot_mask] = median_filter(stack, (1, 3, 3))[:, hot_mask]
    return short, long
