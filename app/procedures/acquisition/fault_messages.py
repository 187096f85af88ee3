"""Messages for bench faults, and the diagnosis of a failed calibration from the frames that it has."""

from app.config.model_registry import MODELS
from app.config.schema import ModelName
from app.procedures.acquisition.probe_dataset import ProbeDataset
from drivers.bench.base import Bench, ExposureResponse
from drivers.slm.panel.geometry import Panel
from drivers.types import BenchError
from models.fiber.preprocessing.speckle_statistics import estimate_field_band

NO_SPECKLE = (
    "The frames show no speckle that changes with the mask. Check that the laser is on, that the shutter is open, "
    "that the SLM shows the masks, and that the camera sees the core without saturating. Then calibrate again."
)
NO_RECORDED_SPECKLE = "The recording shows no speckle that changes with the mask. Check its frames and its dark frames."
NOT_REPEATABLE = (
    "The same mask does not give the same speckle twice. There may be little or no light, the SLM may not be "
    "modulating, or the fiber may be moving. Run a check to identify the cause."
)
BLENDED_FRAMES = (
    "Frames lag: each is a blend of its mask and an earlier one, or sometimes shows an earlier mask. Lengthen the "
    "SLM's settling time, and discard the camera's buffered frames. Run a check to measure the lag."
)
UNEXPLAINED_FAILURE = "This bench may need more frames: calibrate again with a larger total. If it fails, run a check."
UNEXPLAINED_RECORDING = (
    "The recording may have too few frames or too much noise, or the fiber may have moved during it. "
    "Check also that the camera dropped no frame, that the masks are phases, and that --two-pi-level is right."
)
MAX_FIELD_BANDWIDTH = 0.35  # cycles per pixel; above it a speckle grain spans less than 1.5 pixels
UNDERSAMPLED_SPECKLE = "A speckle grain spans under 1.5 pixels, which needs 4 to 8 frames per input. Magnify the image."
OUTDATED_CURVE = "The run was recorded with another grey-to-phase curve than the config now has, and keeps its own."
NOISY_METER = "The power meter's readings scatter where the camera's light does not."
NOISY_METER_ADVICE = "Put the meter in the beam, raise its `averages`, or take it out of the config."
REUSED_BUFFER = (
    "The function reuses its frame buffer, so the frames of one call overwrite each other. It now gets one mask per "
    "call. Copy each frame (frame.copy()) to allow batches."
)
EXPOSURE_STUCK = (
    "A shorter `exposure` does not reduce the saturation, so the camera ignores or clamps it. "
    "Pass it on to the camera, or dim the laser."
)
WRAPAROUND = (
    "Dark pixels read near the top of the range: unsigned counts wrap around when the dark frame is subtracted."
)
WRAPAROUND_ADVICE = "Convert the frame to float before subtracting: frame.astype(np.float32) - dark_frame."
DARK_EXCESS_ADVICE = (
    "Take the dark frame with the beam blocked, at the same exposure and gain. "
    "Subtract it once, and keep negative counts."
)
UNDERTRAINED_NETWORKS = (
    "The dense networks may need more frames, a larger model.steps or model.latent, or a smaller model.beta."
)


class NoLightError(BenchError):
    """The frames are dark, although the bench was illuminated earlier."""

    def __init__(self) -> None:
        super().__init__("The light has gone out. Check the laser and the shutter, then try again.")


def describe_saturation(fraction: float, *, is_exposure_stuck: bool = False) -> str:
    """Return the message for a saturated `fraction` of the core's pixels."""
    advice = EXPOSURE_STUCK if is_exposure_stuck else "Shorten the exposure or dim the laser."
    return f"{fraction:.0%} of the core's pixels are saturated. {advice}"


def describe_dark_excess(excess: float) -> str:
    """Return the message for a dark level that is too high by `excess` times the mean speckle intensity."""
    return f"The dark level is over-subtracted, by {excess:.0%} or more of the speckle's mean intensity."


def describe_clip_level(bench: Bench) -> str:
    """Return the message for a bench whose measured full scale differs from the configured one."""
    nominal, level = bench.nominal_full_scale, bench.full_scale
    evidence = f"The camera clips at {level:,.6g} counts, below" if level < nominal else "The camera's counts exceed"
    return f"{evidence} its stated full_scale of {nominal:,.6g}. A full scale of {level:,.6g} is used."


def describe_exposure_response(response: ExposureResponse) -> str:
    """Return the message for a `response`, of (requested, measured) doses, that is not proportional."""
    if min(dose for _, dose in response) == 1:
        return "The requested `exposure` has no effect on the frames. Pass it on to the camera."
    requested, measured = next((pair for pair in response if pair[1] > 1.5 * pair[0]), response[-1])
    evidence = f"`exposure` = {requested:.2g} gives {measured:.2g} times the light"
    advice = "Dim the laser and lengthen the base exposure to avoid this."
    return f"The camera's exposure is clamped or rounded: {evidence}. The measured values are used. {advice}"


def describe_fiber_movement(correlation: float) -> str:
    """Return the message for a calibration during which a reference frame's `correlation` fell."""
    advice = "Secure the fiber, let the bench warm up, and start a new run."
    return f"The fiber moved: speckle correlation fell to {correlation:.2f} during the calibration. {advice}"


def describe_stroke_error(assumed: Panel, measured: Panel) -> str:
    """Return how the `measured` grey-to-phase curve differs from the `assumed` one."""
    if abs(measured.stroke / assumed.stroke - 1) < 0.03:
        return "The SLM's stroke is right, but its phase is wrong at the grey levels between."
    return f"The SLM's stroke is {2 * measured.stroke:.2f}π, not {2 * assumed.stroke:.2f}π."


def list_failure_causes(
    probes: ProbeDataset, min_probe_count: int, model_name: ModelName, *, is_imported: bool = False
) -> list[str]:
    """Return the probable causes of a fit that did not converge, most probable first. The list is never empty.

    `min_probe_count` is what a fault-free bench needs for this fiber. The thresholds are empirical, on the emulator.
    """
    batch, model, spec, causes = probes.get_batch(), probes.get_model(), MODELS[model_name], []
    if (dark_count := probes.dark_frame_count) > 0.1 * len(probes):
        causes.append(f"{dark_count} frames were dark, and were excluded. Check the laser and the camera's trigger.")
    if len(probes) < min_probe_count:
        remedy = "Record more." if is_imported else f"Calibrate again with the {model_name} Model and more frames."
        causes.append(f"Too few frames: this Model needs {min_probe_count} or more random masks here. {remedy}")
    if (saturated_fraction := float(batch.clipped[:, model.core_mask].float().mean())) > 0.03:
        causes.append(describe_saturation(saturated_fraction))
    if (stability := probes.compute_stability()) < 0.9:
        causes.append(describe_fiber_movement(stability))
    if (repeatability := probes.compute_repeatability()) < 0.8:
        remedy = "Increase the light on the camera, or the SLM's settling time."
        causes.append(f"The frames are noisy: a repeated mask correlates at only {repeatability:.2f}. {remedy}")
    core_frames = batch.frames[:256, model.core_mask]
    contrast = float((core_frames.std(0) / core_frames.mean(0).clamp(min=1e-30)).median())
    if contrast < 0.8 / model.channel_count**0.5 and not model.setup.amplitude:
        remedy = "Remove stray light and the dark level, or put a polariser before the camera."
        causes.append(f"Speckle contrast is {contrast:.2f}, where one polarisation gives about 1. {remedy}")
    needs_fine_sampling = spec.has_output_basis and len(probes) < 8 * model.input_count
    if needs_fine_sampling and estimate_field_band(batch.frames) > MAX_FIELD_BANDWIDTH:
        causes.append(UNDERSAMPLED_SPECKLE)
    fallback = UNEXPLAINED_RECORDING if is_imported else UNEXPLAINED_FAILURE
    return causes or [UNDERTRAINED_NETWORKS if spec.has_own_actor else fallback]
