"""The limits at which `check` reports a finding or skips a measurement."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CheckThresholds:
    """The limits of `check`. Unless a derivation is given, a value is empirical, on the emulator."""

    min_repeatability: float = 0.92  # derived: s² / (s² + 1), for speckle of s = 3.4 times the noise
    max_measurable_saturation: float = 0.15  # saturated fraction of the core, above which other measurements are wrong
    min_mean_count: float = 3  # of speckle in integer frames; below it, quantisation noise is reported
    min_inputs_per_mode: float = 1.5
    min_drift_correlation: float = 0.9  # speckle correlation across a calibration or a phase sweep
    # Unmodulated light is a fault if it exceeds both of these fractions: of a flat mask's intensity, and of speckle's.
    max_unmodulated_flat: float = 0.08
    max_unmodulated_speckle: float = 0.12
    # The speckle contrast is measured only within these limits.
    max_contrast_unmodulated: float = 0.4
    max_contrast_saturation: float = 0.2
    min_contrast_repeatability: float = 0.8
    # A low contrast is a background if the skewness gives less than this fraction of the contrast's extra channels.
    max_background_skewness: float = 0.12
    max_laser_noise: float = 0.04  # relative standard deviation of the power
    max_jitter_grains: float = 0.06  # standard deviation of the image's position, in speckle grains
    # Repeatability that is lost to flicker or pointing: from which the cause is identified, and is a finding.
    min_fluctuation_loss: float = 0.002
    max_fluctuation_loss: float = 0.005
    min_pointing_share: float = 0.35  # a flat mask's loss over a random mask's: pointing above it, and flicker below
    drift_fluctuation_ratio: float = 1.5  # multiple of that loss by which a drift must exceed the noise
    min_explained_loss: float = 0.25  # fraction of 1 - repeatability, from which fluctuations replace a drift finding


THRESHOLDS = CheckThresholds()
