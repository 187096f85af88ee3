"""The commands of compressive imaging."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from app.cli.decorators import CommandGroup, forward_arguments, run_in_lab, with_demo_lab
from app.cli.options import ConfigFile, DemoDirectory, Json, Overwrite, RunDirectory

if TYPE_CHECKING:
    from app.cli.step_types import Lab, Monitor, Result

cli = CommandGroup()

OUTPUT_FILE_HELP = "`mean` and `variance` in an .npz, .mat or .h5, or a figure in a .png."
OutputFile = Annotated[Path | None, Option(metavar="FILE", help=OUTPUT_FILE_HELP)]
Method = Annotated[str | None, Option(metavar="NAME", help="bayes (the default), fista, group, background or ridge.")]
Prior = Annotated[Path | None, Option(metavar="FILE", help="Use this prior, from `image prior`, as the method.")]
SOLVER_HELP = "Exact, or covariance-free. Default: whichever is cheaper."
Solver = Annotated[str | None, Option(metavar="auto|exact|cg", help=SOLVER_HELP)]
PatternCount = Annotated[int | None, Option(metavar="M", help="The number of patterns. Default: 300.")]
Sample = Annotated[str | None, Option(metavar="beads|chart|IMAGE", help="The emulator's sample. Default: beads.")]
DETECTOR_HELP = "The sum of each camera frame (default), or bench.sample_meter."
Detector = Annotated[str | None, Option(metavar="camera|meter", help=DETECTOR_HELP)]


PATTERNS_HELP = "(M, H, W) in an array file or a TIFF, or a directory of images."


@cli.callback(invoke_without_command=True, no_args_is_help=True)
def reconstruct_image(
    context: typer.Context,
    patterns: Annotated[Path | None, Option(metavar="FILE", help=PATTERNS_HELP)] = None,
    signal: Annotated[Path | None, Option(metavar="FILE", help="(M,) in an array file, or a column of text.")] = None,
    run: Annotated[Path | None, Option("--run", metavar="RUN", help="Use this run's readings instead.")] = None,
    step: Annotated[int | None, Option(metavar="N", help="The run's step. Default: its latest sample.")] = None,
    out: OutputFile = None,
    method: Method = None,
    prior: Prior = None,
    solver: Solver = None,
    overwrite: Overwrite = False,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Reconstruct a sample and its variance from speckle patterns and the total signal for each."""
    if subcommand := context.invoked_subcommand:
        if any(context.params.values()):
            context.fail(f"Options follow the command's name: fiberpilot image {subcommand} [OPTIONS]")
        return

    def run_command(lab: "Lab", monitor: "Monitor") -> "Result":
        from app.errors import LabError

        options: dict[str, Any] = {"method": method, "prior": prior, "solver": solver, "overwrite": overwrite}
        if out and run and not (patterns or signal):
            return lab.image_again(run, out, step=step, monitor=monitor, **options)
        if not (out and patterns and signal) or run or step:
            raise LabError("Give --out, and either --patterns and --signal, or --run.")
        return lab.image(patterns, signal, out, monitor=monitor, **options)

    run_in_lab(run_command, config, json)


@cli.register_step("demo", with_demo_lab)
def run_demo(
    lab: "Lab",
    monitor: "Monitor",
    out: DemoDirectory = None,
    sample: Sample = None,
    count: PatternCount = None,
    detector: Detector = None,
    method: Method = None,
) -> "Result":
    """Image a sample on the emulator, and save a figure."""
    return lab.image_demo(out, sample=sample, count=count, detector=detector, method=method, monitor=monitor)


@cli.register_step("record")
def record_patterns(lab: "Lab", monitor: "Monitor", run: RunDirectory, count: PatternCount = None) -> "Result":
    """Record speckle patterns, with no sample in the beam. Calibration frames count towards the total."""
    return lab.record_patterns(run, count, monitor=monitor)


SOURCE_HELP = "The patterns. Default: recorded, if still valid."


@cli.register_step("measure")
def measure_sample(
    lab: "Lab",
    monitor: "Monitor",
    run: RunDirectory,
    count: PatternCount = None,
    source: Annotated[str | None, Option(metavar="recorded|predicted", help=SOURCE_HELP)] = None,
    detector: Detector = None,
    exposure: Annotated[float | None, Option(metavar="F", help="As a multiple of the exposure for speckle.")] = None,
    sample: Sample = None,
    out: OutputFile = None,
    method: Method = None,
    prior: Prior = None,
    solver: Solver = None,
    overwrite: Overwrite = False,
) -> "Result":
    """Illuminate the sample with the patterns, and reconstruct it."""
    return forward_arguments(lab.measure_sample, locals())
