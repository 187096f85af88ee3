"""The `image` subcommands that train on a lab's own acquisitions."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from app.cli.decorators import CommandGroup, forward_arguments
from app.cli.options import Overwrite, RunDirectory

if TYPE_CHECKING:
    from app.cli.step_types import Lab, Monitor, Result

cli = CommandGroup()

CheckpointFile = Annotated[Path, Option(metavar="FILE", help="The .safetensors file to write.")]
Ista = Annotated[bool, Option("--ista", help="Omit FISTA's momentum.")]
STACK_FORMATS = "an array file, a TIFF, or a directory of images"


GRADIENT_HELP = "`network` also backpropagates through the solver."


@cli.register_step("prior")
def learn_prior(
    lab: "Lab",
    monitor: "Monitor",
    out: CheckpointFile,
    runs: Annotated[list[Path] | None, Argument(metavar="[RUN]...", help="Learn from all of their samples.")] = None,
    patterns: Annotated[Path | None, Option(metavar="FILE", help="(M, H, W) patterns, instead of runs.")] = None,
    signal: Annotated[Path | None, Option(metavar="FILE", help="Their (N, M) signals, for N samples.")] = None,
    gradient: Annotated[str | None, Option(metavar="output|network", help=GRADIENT_HELP)] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Training steps. Default: 80.")] = None,
    overwrite: Overwrite = False,
) -> "Result":
    """Learn a prior and the noise level from several samples, without ground truth."""
    options: dict[str, Any] = {"gradient": gradient, "steps": steps, "overwrite": overwrite}
    return lab.learn_prior(out, runs or (), patterns=patterns, signals=signal, monitor=monitor, **options)


@cli.register_step("pairs")
def record_pairs(
    lab: "Lab",
    monitor: "Monitor",
    run: RunDirectory,
    count: Annotated[int | None, Option(metavar="N", help="The maximum number of pairs. Default: 100.")] = None,
    ratio: Annotated[float | None, Option(metavar="R", help="The short exposure over the long. Default: 0.01.")] = None,
    speckle: Annotated[bool, Option("--speckle", help="Use random masks, even if the run has targets.")] = False,
) -> "Result":
    """Record short and long exposures of the run's latest targets, to train a denoiser."""
    return lab.record_pairs(run, count, ratio=ratio, speckle=speckle, monitor=monitor)


NETWORK_HELP = "plain, group, dense-sparse, equivariant (the default) or learned-group."
CLOSURE_HELP = "A learned group's closure constraint. Default: exact."


@cli.register_step("train")
def train_denoiser(
    lab: "Lab",
    monitor: "Monitor",
    out: CheckpointFile,
    run: Annotated[Path | None, Argument(metavar="[RUN]", help="Train on its latest pairs.")] = None,
    short: Annotated[Path | None, Option(metavar="FILE", help=f"Or on short exposures in {STACK_FORMATS}.")] = None,
    long: Annotated[Path | None, Option(metavar="FILE", help="The long exposures, in the same order.")] = None,
    network: Annotated[str | None, Option(metavar="NAME", help=NETWORK_HELP)] = None,
    filters: Annotated[int | None, Option(metavar="N", help="Filters per layer. Default: 16.")] = None,
    side: Annotated[int | None, Option(metavar="P", help="Filter size: 3, 5, 7 (the default), 9 or 11.")] = None,
    layers: Annotated[int | None, Option(metavar="T", help="Unrolled layers. Default: 4.")] = None,
    order: Annotated[int | None, Option(metavar="K", help="Filters per orbit or group. Default: 4.")] = None,
    closure: Annotated[str | None, Option(metavar="exact|penalty|none", help=CLOSURE_HELP)] = None,
    tied: Annotated[bool, Option("--tied", help="Share the filters among all layers.")] = False,
    ista: Ista = False,
    steps: Annotated[int | None, Option(metavar="N", help="Training steps. Default: 300.")] = None,
    overwrite: Overwrite = False,
) -> "Result":
    """Train a low-light denoiser, and compare it with a tuned Gaussian blur."""
    return forward_arguments(lab.train_denoiser, locals())


@cli.register_step("denoise")
def denoise_frames(
    lab: "Lab",
    monitor: "Monitor",
    denoiser: Annotated[Path, Argument(metavar="DENOISER", help="A file from `image train`.")],
    frames: Annotated[Path, Argument(metavar="FRAMES", help=f"Short exposures in {STACK_FORMATS}.")],
    out: Annotated[Path, Option(metavar="FILE", help="The .npy, .npz, .mat, .h5 or .tif file to write.")],
    overwrite: Overwrite = False,
) -> "Result":
    """Apply a trained denoiser to frames."""
    return lab.denoise(denoiser, frames, out, overwrite=overwrite, monitor=monitor)


@cli.register_step("codes")
def learn_codes(
    lab: "Lab",
    monitor: "Monitor",
    pictures: Annotated[list[str], Argument(metavar="IMAGES...", help="Any targets, such as digits:1000.")],
    out: Annotated[Path, Option(metavar="FILE", help="`codes`, `atoms` and `clusters` in an .npz, .mat or .h5.")],
    network: Annotated[str | None, Option(metavar="group|sparse|dense-sparse", help="Default: group.")] = None,
    groups: Annotated[int | None, Option(metavar="G", help="The number of groups and clusters. Default: 10.")] = None,
    size: Annotated[int | None, Option(metavar="N", help="Atoms per group. Default: 16.")] = None,
    side: Annotated[int | None, Option(metavar="P", help="Downsample images to P × P pixels. Default: 14.")] = None,
    weight: Annotated[float | None, Option(metavar="L", help="λ. Default: 0.45 for groups, else 0.15.")] = None,
    ista: Ista = False,
    steps: Annotated[int | None, Option(metavar="N", help="Training steps. Default: 150.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="The random seed of the initial atoms.")] = None,
    overwrite: Overwrite = False,
) -> "Result":
    """Learn a dictionary of unlabelled images, and cluster their codes."""
    return forward_arguments(lab.learn_codes, locals())
