"""Decide whether a reconstruction can be trusted, from its held-out residual, the noise and its sign."""

from models.inverse.imaging import Reconstruction

MAX_RESIDUAL = 0.85  # relative to that of the mean signal, and to that of the best uniform sample
MAX_NOISE_MULTIPLE = 4  # multiple of the repeat error. Eight repeats estimate that error to 25%.
MAX_MISMATCHED_RESIDUAL = 1 / 3  # relative to the uniform sample's: 90% of the variance is explained
MAX_UNDERSAMPLED_RESIDUAL = 1 / 2  # relative to the uniform sample's: 75% of the variance is explained
MAX_FITTED_NOISE_MULTIPLE = 3  # multiple of the repeat error, up to which the fitted readings agree with their patterns
MAX_NEGATIVE_FRACTION = 0.5


def predicts_signal(reconstruction: Reconstruction) -> bool:
    """Return whether the held-out residual is significantly below chance (p ≈ 1/300, by Student's t)."""
    count = len(reconstruction.held_out_indices)
    return bool(reconstruction.residual < min(MAX_RESIDUAL, (count / (count + 9 + 60 / count)) ** 0.5))


def find_defect(reconstruction: Reconstruction, repeat_error: float | None) -> str | None:
    """Return why an image that `predicts_signal` is still wrong, or None if no check fails.

    The residual has three parts: noise, detail that so few patterns cannot determine, and a mismatch between the
    readings and their patterns. The fitted noise includes the third and not the second, which tells them apart.
    """
    residual, uniform_residual = reconstruction.residual, reconstruction.uniform_residual
    if reconstruction.negative_fraction > MAX_NEGATIVE_FRACTION:
        defect = "The image is inverted: it is mostly below zero, so the signal falls where the light rises."
        return f"{defect} Check the signal's unit and range, and negate it if the detector's output is negative."
    if residual > MAX_RESIDUAL * uniform_residual:
        defect = f"A uniform sample predicts held-out signals as well, with a residual of {uniform_residual:.2f}"
        return f"{defect}, so the data do not support the image's features. Use more patterns or more light."
    if repeat_error is None or residual <= MAX_NOISE_MULTIPLE * repeat_error:
        return None
    is_undersampled = reconstruction.noise <= MAX_FITTED_NOISE_MULTIPLE * repeat_error
    if residual <= uniform_residual * (MAX_UNDERSAMPLED_RESIDUAL if is_undersampled else MAX_MISMATCHED_RESIDUAL):
        return None
    cause = "There are too few patterns" if is_undersampled else "The fiber or the sample may have moved"
    return (
        f"Noise does not explain the held-out residual of {residual:.2f}, as the repeat error is {repeat_error:.2f}, "
        f"so do not trust the image. {cause}, or the method does not suit the sample."
    )
