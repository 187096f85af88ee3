"""The message and the advice of each finding of `check`."""

from torch import Tensor

from app.procedures.acquisition import fault_messages
from app.procedures.diagnostics.results import Finding, format_duration
from drivers.bench.base import Bench
from drivers.slm.panel.geometry import Panel
from models.fiber.diagnostics import count_faults
from models.fiber.diagnostics.bench_statistics import FrameTiming
from models.fiber.preprocessing.channel_statistics import compute_frame_factor

APPLY_ADVICE = "Apply the measured settings"
INCOMPLETE_NOTE = "Some values could not be measured. Correct the findings, and check again."
NO_CURVE_NOTE = "The grey-to-phase curve could not be measured, because no curve fits its frames. Check again."
UNSTEADY_NOTE = "The field Model infers what is unsteady in each frame, so it calibrates this bench from more frames."
LASER_NOISE_NOTE = "The field Model infers each frame's gain."
MAX_DARK_EXCESS = 0.1  # fraction of the mean speckle intensity
MIN_STROKE_TURNS = 0.65  # in units of 2π; a shorter stroke degrades images even with the correct phase curve


def describe_saturation(fraction: float, is_fixable: bool, is_exposure_stuck: bool = False) -> Finding:
    """Report that `fraction` of the core is saturated. `is_fixable` means that the measured settings correct it."""
    advice = "Shorten the exposure, lower the camera's gain, or dim the laser with a neutral-density filter."
    if is_fixable or is_exposure_stuck:
        advice = f"{APPLY_ADVICE} to shorten the exposure." if is_fixable else fault_messages.EXPOSURE_STUCK
    return Finding(code="saturation", message=f"{fraction:.0%} of the core's pixels are saturated.", advice=advice)


def list_compensated_faults(bench: Bench) -> list[Finding]:
    """Return a finding for each camera fault that `bench` has detected and compensates for."""
    advice, faults = "Calibrate, control, focus and hold compensate for this.", []
    if bench.tuning.clip_level:
        faults.append(Finding(code="full_scale", message=fault_messages.describe_clip_level(bench), advice=advice))
    if response := bench.tuning.exposure_response:
        message = fault_messages.describe_exposure_response(response)
        faults.append(Finding(code="exposure", message=message, advice="Until then, images may saturate."))
    if bench.reuses_buffer:
        faults.append(Finding(code="buffer", message=fault_messages.REUSED_BUFFER, advice=advice))
    return faults


def find_dark_level_fault(frames: Tensor, repeatability: float) -> Finding | None:
    """Return a finding if the (K, H, W) `frames` of random masks show wraparound or an excessive dark level."""
    if count_faults.has_wraparound(frames):
        return Finding(code="dark_level", message=fault_messages.WRAPAROUND, advice=fault_messages.WRAPAROUND_ADVICE)
    if (excess := count_faults.estimate_dark_excess(frames, repeatability)) > MAX_DARK_EXCESS:
        message = fault_messages.describe_dark_excess(excess)
        return Finding(code="dark_level", message=message, advice=fault_messages.DARK_EXCESS_ADVICE)
    return None


def describe_low_signal(repeatability: float, fixable: bool) -> Finding:
    """Report a low signal-to-noise ratio. `fixable` means that the measured settings correct it."""
    message = f"Speckle is barely above the noise: two frames of one mask correlate at {repeatability:.2f}."
    message = message if repeatability else "No speckle is detectable above the camera's noise."
    if fixable:
        return Finding(code="dark", message=message, advice=f"{APPLY_ADVICE} to lengthen the exposure.")
    advice = "Check that the laser is on, the shutter open and the core in view."
    advice += " Then raise the power or the exposure, or improve the coupling into the fiber."
    return Finding(code="dark", message=message, advice=advice)


def describe_signal_loss() -> Finding:
    """Report that some or all frames became dark during the check."""
    message = "The speckle vanished during the check, from some frames or from all."
    advice = "Check the laser and the shutter, and that the camera returns a new, whole frame every time."
    return Finding(code="dark", message=message, advice=advice)


def describe_quantization_noise(mean_count: float) -> Finding:
    """Report speckle whose `mean_count` is so low that quantisation dominates the noise."""
    message = f"Speckle averages only {mean_count:.1f} counts, so rounding to whole counts is a large noise."
    advice = "Raise the power, the exposure or the camera's gain, or use a deeper pixel format."
    return Finding(code="dark", message=message, advice=advice)


def describe_lag(timing: FrameTiming, configured_lag: int) -> Finding:
    """Report that `timing` differs from `configured_lag` frames, or that frames blend consecutive masks."""
    if timing.is_sharp:
        description = f"Frames lag their masks by {timing.main_lag}" if timing.main_lag else "Frames do not lag"
        advice = f"{APPLY_ADVICE}."
        if timing.main_lag:
            advice += " Preferably, trigger the camera or drop its buffered frames."
        return Finding(code="lag", message=f"{description}, but bench.lag_frames is {configured_lag}.", advice=advice)
    message = f"Frames blend their mask with the previous one, which persists for {timing.last_lag} frame(s)."
    advice = "Wait longer for the SLM to settle before each exposure, and drop the frames that the camera has buffered."
    return Finding(code="lag", message=message, advice=f"{advice} No setting here can undo a blend.")


def describe_stale_frames(fraction: float) -> Finding:
    """Report that `fraction` of the frames show the previous mask."""
    message = f"About {fraction:.0%} of the frames show the previous mask."
    advice = "Wait longer for the SLM before each exposure, and trigger the camera or drop its buffered frames."
    return Finding(code="lag", message=message, advice=advice)


def describe_incomplete_settling(configured_s: float, required_s: float) -> Finding:
    """Report that the SLM needs `required_s` seconds to settle, rather than `configured_s`."""
    message = f"The SLM has not settled after {configured_s:g} s, so frames contain part of the previous mask."
    advice = f"{APPLY_ADVICE} to wait {required_s:g} s."
    return Finding(code="lag", message=message, advice=advice)


def describe_phase_curve_error(assumed: Panel, measured: Panel) -> Finding:
    """Report that the `measured` grey-to-phase curve differs from the `assumed` one."""
    advice = f"{APPLY_ADVICE} to use the measured curve."
    if measured.stroke < 0.95:
        advice += " If the SLM's own software can widen its range to 2π at this wavelength, do that first."
    return Finding(code="stroke", message=fault_messages.describe_stroke_error(assumed, measured), advice=advice)


def describe_short_stroke(measured: Panel) -> Finding:
    """Report that the phase range of the `measured` panel is far below 2π."""
    message = f"The SLM's stroke is only {2 * measured.stroke:.2f}π, which limits images even with the right curve."
    advice = "Widen the range in the SLM's own software, and check that the panel suits this wavelength."
    return Finding(code="stroke", message=message, advice=advice)


def describe_channels(contrast: float, channel_count: int) -> str:
    """Return a note on a low speckle `contrast` from `channel_count` strong channels, with its cost in frames."""
    prefix = f"Speckle contrast is {contrast:.2f}"
    if channel_count == 1:
        cause = "from a broad laser line, a leaking polariser or some stray light"
        cost = f"up to {compute_frame_factor(2):.2f} times the frames"
        return f"{prefix}, {cause}. The field Model adds a weak channel where that helps, which may take {cost}."
    cause = "there is no polariser before the camera, or the laser's line is broad for this fiber"
    cost = f"about {compute_frame_factor(channel_count):.2f} times the frames of one"
    return f"{prefix}: {cause}. The field Model fits {channel_count} incoherent channels, which takes {cost}."


def describe_background(contrast: float) -> Finding:
    """Report a low speckle `contrast` whose intensity distribution is that of one channel on a constant background."""
    message = f"Speckle contrast is {contrast:.2f}, and the intensity distribution shows a constant background."
    advice = "Shield the camera from stray light, and subtract its dark level."
    return Finding(code="background", message=message, advice=advice)


def describe_laser_noise(relative_std: float) -> Finding:
    """Report that the laser's power has a standard deviation of `relative_std` between frames."""
    message = f"The laser's power varies by {relative_std:.0%} between frames."
    return Finding(code="unsteady", message=message, advice="Let the laser warm up, or add a power meter.")


def describe_jitter(jitter_px: float) -> Finding:
    """Report that the image's position has a standard deviation of `jitter_px` along each axis."""
    advice = "Stiffen the mounts of the camera, the lens and the fiber's output end, and switch off the camera's fan."
    return Finding(code="unsteady", message=f"The image jitters by {jitter_px:.2f} px on the camera.", advice=advice)


def describe_speckle_fluctuation(flicker: float | None, pointing_rad: float | None) -> list[Finding]:
    """Report the SLM's `flicker` and the launch's `pointing_rad`, if not 0. Both are None if the cause is unknown."""
    flicker_advice = "Expose for a whole number of the SLM's refresh periods, or trigger the camera from it."
    pointing_advice = "Stiffen the mounts before the fiber, and shield the beam and the fiber from vibration."
    texts = []
    if flicker is None or pointing_rad is None:
        message = "Speckle varies between frames of one mask, from the SLM's flicker or the launch's pointing."
        texts.append((message, f"{flicker_advice} {pointing_advice}"))
    if flicker:
        texts.append((f"The SLM flickers by {flicker:.1%} of its stroke.", flicker_advice))
    if pointing_rad:
        message = f"The launch's pointing jitters by {pointing_rad:.2f} rad at the core's edge, or the fiber vibrates."
        texts.append((message, pointing_advice))
    return [Finding(code="unsteady", message=message, advice=advice) for message, advice in texts]


def describe_unmodulated_light(fraction: float) -> Finding:
    """Report that `fraction` of the light is not modulated by the SLM."""
    message = f"About {fraction:.0%} of the light is unmodulated."
    advice = "Turn the input polarisation along the SLM's active axis, and keep the beam inside the active area."
    advice += " A carrier grating, with an iris on its first order, removes the rest."
    return Finding(code="unmodulated", message=message, advice=advice)


def describe_missing_modulation() -> Finding:
    """Report that the frames do not depend on the mask."""
    return Finding(
        code="unmodulated",
        message="The camera detects light, but it does not change with the mask.",
        advice="Check that the masks reach the SLM and lie under the beam, that the polarisation is along its active "
        "axis, and that the camera returns new frames.",
    )


def describe_drift(time_s: float, frame_count: int, correlation: float) -> Finding:
    """Report a decorrelation time `time_s`, which leaves `correlation` after a calibration of `frame_count` frames."""
    message = f"Speckle decorrelates in {format_duration(time_s)}."
    message += f" Over a calibration of {frame_count:,} frames its correlation would fall to {correlation:.2f}."
    advice = "Fix the fiber along its whole length, shield it from draughts, and let the laser and the SLM warm up."
    advice += " The field VAE allows for a fall to about 0.6, but loses some fidelity."
    return Finding(code="drift", message=message, advice=advice)


def describe_unstable_speckle() -> Finding:
    """Report speckle that changes between consecutive frames of one mask."""
    message = "Speckle changes from one frame to the next, although the mask is constant."
    advice = "Fix the fiber along its whole length, and shield it from draughts and vibration."
    advice += " Check that the laser runs in one mode, and that the exposure averages over the SLM's flicker."
    return Finding(code="drift", message=message, advice=advice)
