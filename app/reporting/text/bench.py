"""Format the results of `check`, `snap`, `devices` and `laser`."""

import math

from app.procedures.diagnostics.results import CheckResult, format_duration
from app.procedures.results import LaserResult, ScanResult, SnapshotResult
from app.reporting.text.plurals import format_count


def format_check_measurements(result: CheckResult) -> dict[str, str]:
    """Return the quantities that a check measured, by label."""
    core, decorrelation_s = result.core, result.decorrelation_s
    rows = {
        "Exposure": result.exposure_s and f"{1000 * result.exposure_s:.3g} ms",
        "Dark level": result.dark_level and f"{result.dark_level:.0f} counts",
        "Brightness": result.brightness and f"{result.brightness:.1%} of full scale, {result.saturated:.1%} saturated",
        "Core": core and f"row {core.row:.0f}, column {core.column:.0f}, radius {core.radius_px:.0f} pixels",
        "Grain": result.grain_px and f"{result.grain_px:.1f} pixels; modes: about {result.modes:,}",
        "Lag": result.lag_frames is not None and format_count(result.lag_frames, "frame"),
        "Settling": result.settle_s and f"{result.settle_s:g} s is enough",
        "Repeatability": result.repeatability and f"{result.repeatability:.3f}",
        "Contrast": result.contrast and f"{result.contrast:.2f}",
        "Channels": result.channels and str(result.channels),
        "Laser noise": result.laser_noise is not None and f"{result.laser_noise:.1%}",
        "Image jitter": result.jitter_px is not None and f"{result.jitter_px:.2f} pixels",
        "SLM flicker": result.flicker and f"{result.flicker:.1%} of the stroke",
        "Pointing": result.pointing_rad and f"{result.pointing_rad:.2f} rad at the core's edge",
        "Stroke": result.stroke_rad and f"{result.stroke_rad / math.pi:.2f}π",
        "Unmodulated": result.unmodulated is not None and f"{result.unmodulated:.1%}",
    }
    if result.planned_frames and result.frame_s is not None:
        rows["Decorrelation"] = f"in about {format_duration(decorrelation_s)}" if decorrelation_s else "none seen"
        duration = format_duration(result.planned_frames * result.frame_s)
        duration += " of emulated time" if result.emulated else ""
        prediction = f"predicted to end at a speckle correlation of {result.planned_correlation:.2f}"
        rows["Calibration"] = f"{result.planned_frames:,} frames in {duration}, {prediction}"
    return {name: text for name, text in rows.items() if text}


def format_check(result: CheckResult) -> list[str]:
    """Return the lines of a check's measurements, notes, findings and proposed settings."""
    lines = [f"{name + ':':<15}{text}" for name, text in format_check_measurements(result).items()]
    lines += [f"Note: {note}" for note in result.notes]
    count = len(result.findings)
    lines += [f"{format_count(count, 'finding') if count else 'No findings'}, from {result.frames} frames."]
    lines += [f"{finding.code}: {finding.message} {finding.advice}" for finding in result.findings]
    return lines + ([describe_settings(result)] if result.settings else [])


def describe_settings(result: CheckResult) -> str:
    """Return one sentence with the settings that a check measured, and whether they were applied."""
    values = (f"{key}{'' if isinstance(value, list) else f' = {value:g}'}" for key, value in result.settings.items())
    return f"{'Applied' if result.applied else 'Measured settings, not yet applied'}: {', '.join(values)}."


def describe_power(power_w: float) -> str:
    """Return `power_w` with four significant digits, in W, mW, µW or nW."""
    units = ((1, "W"), (1e-3, "mW"), (1e-6, "µW"), (1e-9, "nW"))
    scale, unit = next(((scale, unit) for scale, unit in units if abs(power_w) >= scale), units[-1])
    return f"{power_w / scale:#.4g} {unit}"


def format_snapshot(result: SnapshotResult) -> list[str]:
    """Return one line with the statistics of a camera frame."""
    parts = [
        f"Mean {result.mean:,.1f} and peak {result.peak:,.0f} of {result.full_scale:,.0f} counts",
        f"{result.saturated_pixels:,} pixels saturated",
        result.exposure_s and f"exposure {1000 * result.exposure_s:.3g} ms",
        result.power_w is not None and f"power {describe_power(result.power_w)}",
    ]
    return ["; ".join(part for part in parts if part) + "."]


def format_laser_status(result: LaserResult) -> list[str]:
    """Return a line with the laser's emission state and power limits, followed by its warnings."""
    idle_state = "ON, but not emitting yet" if result.on else "off"
    state = f"EMITTING {result.measured_mw:.3g} mW" if result.emitting else idle_state
    limits = f"Its setpoint is {result.setpoint_mw:g} mW, and the config allows {result.max_power_mw:g}."
    return [f"The {result.wavelength_nm:g} nm laser is {state}. {limits}", *result.warnings]


def format_device_scan(result: ScanResult) -> list[str]:
    """Return the lines that list the detected monitors, cameras and instruments, and any errors."""
    monitor_template = "{index}: {name}, {height_px} rows × {width_px} columns"
    monitors = [monitor_template.format(**info) + (", primary" if info["primary"] else "") for info in result.monitors]
    cameras = ["{vendor} {model}, serial {serial}, producer {producer}".format(**info) for info in result.cameras]
    titles = "Monitors (bench.slm.monitor)", "Cameras (bench.camera)", "Instruments (resource)"
    lines = []
    for title, items in zip(titles, (monitors, cameras, result.instruments), strict=True):
        lines += [title, *(f"  {item}" for item in items or ["none"])]
    return lines + result.problems
