"""Save a bench's tuning in a run's manifest, and restore it from there."""

from dataclasses import asdict

from app.errors import CorruptFileError, LabError
from app.files.runs.manifest import BenchRecord, Step
from app.files.runs.store import Run
from app.procedures.acquisition.bench_tuner import is_miscalibrated
from drivers.bench.base import Bench, BenchTuning
from models.fiber.preprocessing.speckle_statistics import SATURATION_RANGE


def save_bench_state(bench: Bench, run: Run, step: Step, corrections: list[str]) -> None:
    """Store the dark frame, flatness map and tuning of `bench`, once it is tuned for the speckle of a new run."""
    for name, values in (("dark", bench.tuning.dark), ("flatness", bench.flatness)):
        if values is not None:
            run.write_arrays(step, name, {name: values})
    run.manifest.bench = create_bench_record(bench, step.number, corrections)
    run.save()


def create_bench_record(bench: Bench, step_number: int, corrections: list[str]) -> BenchRecord:
    """Return the manifest record of `bench`, as tuned in the step `step_number` with these `corrections`."""
    tuning = bench.tuning
    return BenchRecord(
        emulated=bench.is_emulated,
        input_shape=bench.input_shape,
        renderer=bench.panel,
        full_scale=bench.full_scale,
        nominal_full_scale=bench.nominal_full_scale if tuning.clip_level else None,
        exposure_s=tuning.exposure_s,
        camera_setup=dict(bench.camera_setup),
        configured_curve=bench.configured_tuning.curve,
        dimming=tuning.dimming,
        power_w=tuning.power_w,
        lag_frames=tuning.lag_frames,
        settle_s=None if tuning.settle_s == bench.configured_tuning.settle_s else tuning.settle_s,
        corrections=corrections,
        tuning_frames=tuning.frames,
        tuned_in_step=step_number,
    )


def save_clip_level(bench: Bench, run: Run) -> None:
    """Store the clipping level that a step has measured. The caller holds the run's lock."""
    assert run.manifest.bench
    run.manifest.bench.full_scale, run.manifest.bench.nominal_full_scale = bench.full_scale, bench.nominal_full_scale
    run.save()


def has_outdated_curve(bench: Bench, record: BenchRecord) -> bool:
    """Return whether the config's grey-to-phase curve has changed significantly since `record` was made."""
    curve = bench.configured_tuning.curve
    return curve is not None and curve != record.configured_curve and is_miscalibrated(record.renderer, curve, 1)


def _describe_active_area(record: BenchRecord, key: str) -> str:
    """Return the recorded active area in the config's terms, or "" if the setting `key` does not affect it."""
    panel = record.renderer
    if key not in ("corner_px", "macro_px") or not panel.shape:
        return ""
    axes = zip(panel.corner_px, record.input_shape, strict=True)
    centre = [corner + panel.macro_px * side / 2 for corner, side in axes]
    return f"Its active area had {panel.macro_px} pixels per input, and its centre at {centre}. "


def _check_same_source(bench: Bench, run: Run, record: BenchRecord) -> None:
    """Raise LabError if only one of `bench` and `record` is emulated."""
    if bench.is_emulated == record.emulated:
        return
    expected, actual = ("the emulator", "a bench") if record.emulated else ("a bench", "the emulator")
    mismatch = f"{expected}, but this is {actual}."
    if run.manifest.imported:
        raise LabError(f"{run.directory} is linked to {mismatch} Import its data again, into a new run.")
    raise LabError(f"{run.directory} was recorded on {mismatch} Use the config that it was made with.")


def restore_bench(bench: Bench, run: Run) -> BenchRecord:
    """Apply the tuning of the run's first frames to `bench`, and return the run's bench record.

    Raises LabError if the run has no bench, or if its geometry or camera settings differ from those of `bench`.
    """
    if not (record := run.manifest.bench):
        raise LabError(f"{run.directory} is not yet set up for a bench. Calibrate first.")
    if run.needs_link:
        raise LabError(f"{run.directory} was imported, and is not linked to a bench. Verify it first, with no sample.")
    _check_same_source(bench, run, record)
    settle_s, dark = bench.configured_tuning.settle_s, run.read_tuning_array("dark")
    tuning_step = run.get_step(record.tuned_in_step)
    if dark is None and tuning_step.config["bench"]["driver"] != "function":
        raise CorruptFileError(f"{run.get_path(tuning_step, 'dark.h5')} is missing. Restore it, or start a new run.")
    tuning = BenchTuning(
        frames=record.tuning_frames,
        exposure_s=record.exposure_s,
        dimming=record.dimming,
        dark=dark,
        power_w=record.power_w,
        curve=record.renderer.curve,
        lag_frames=record.lag_frames,
        settle_s=settle_s if settle_s is None else max(settle_s, record.settle_s or 0),
        is_legacy_camera="pixel_format" not in record.camera_setup,
        clip_level=record.full_scale if record.nominal_full_scale else None,
    )
    bench.apply_tuning(tuning)
    recorded = asdict(record.renderer) | {"input_shape": record.input_shape}
    # The config may have been corrected to the measured level, which is lower than the converter's by the dark level.
    min_ratio, max_ratio = SATURATION_RANGE
    if not (record.nominal_full_scale and min_ratio <= bench.nominal_full_scale / record.full_scale <= max_ratio):
        recorded["full_scale"] = record.nominal_full_scale or record.full_scale
    current = {"input_shape": bench.input_shape, "full_scale": bench.nominal_full_scale} | asdict(bench.panel)
    recorded |= record.camera_setup
    for key, value in (current | dict(bench.camera_setup)).items():
        if value != recorded.get(key, value):
            advice = f"{_describe_active_area(record, key)}Restore that setting, or start a new run."
            mismatch = f"{run.directory} was recorded with {key} {recorded[key]}, but this bench has {value}."
            raise LabError(f"{mismatch} {advice}")
    return record
