"""The stored results of retina steps."""

from typing import Literal

from pydantic import BaseModel


class RetinaRound(BaseModel):
    """The scores of one round. All but `validation_correlation` are of the held-out movie.

    "The spikes" are the system's response to the original movies. Its rates are estimated from repeated trials.
    """

    round: int
    correlation: float  # of the spikes with the system's rates for the reduced movies; the mean over cells
    predicted_correlation: float  # the same, with the Model's rates
    model_correlation: float  # of the spikes with the Model's rates for the originals
    poisson_loss: float  # of the spikes at the system's rates for the reduced movies
    latent_distance: float  # between the z of a reduced frame and of its original, relative to the spread of z
    validation_correlation: float | None = None  # `correlation` on the validation clips; it selects the best round


class ProxyFit(BaseModel):
    """The correlations of a fitted proxy with held-out recorded spikes."""

    correlation: float
    cnn_correlation: float  # of its CNN alone
    linear_nonlinear_correlation: float
    chance: float  # the correlation that an uninformed proxy could reach by chance


class RetinaResult(RetinaRound):
    """The outcome of a retina step. The inherited scores are those of its best round."""

    emulated: bool = True  # also true for a proxy, which is not a real retina either
    system: Literal["emulator", "proxy"]
    recording: str | None  # the file's name; None for synthetic movies
    pictures: str | None  # the source images of synthetic movies; None for the built-in ones
    preset: Literal["quick", "paper"]
    bottleneck: int
    converged: bool
    ceiling: float  # the correlation of the spikes with the system's rates for the originals
    trial_count: int | None = None  # from which rates are estimated. None in older runs, which read noise-free rates.
    share_of_ceiling: float
    ceiling_loss: float
    baselines: dict[str, float]  # the correlation of each baseline, by name
    proxy: ProxyFit | None
    cells: int
    frame_shape: tuple[int, int]
    span: tuple[float, float]  # the stimulus's darkest and brightest value
    frames: int  # original frames available for training
    held_out: str  # the source of the held-out frames
    held_out_frames: int
    rounds: list[RetinaRound]
    interrupted: bool = True  # until the step ends
    warnings: list[str]
