"""The commands that calibrate a fiber and project images through it."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from app.cli.decorators import CommandGroup, add_placement_options, with_demo_lab
from app.cli.options import DemoDirectory, Inputs, Model, PlacementArguments, RunDirectory, Step, Targets

if TYPE_CHECKING:
    from app.cli.step_types import Lab, Monitor, Result

cli = CommandGroup()


@cli.register_step("demo", with_demo_lab)
def run_demo(
    lab: "Lab", monitor: "Monitor", out: DemoDirectory = None, model: Model = None, inputs: Inputs = None
) -> "Result":
    """Calibrate the emulator, project digits, and save a figure."""
    return lab.demo(out, model=model, inputs=inputs, monitor=monitor)


PLAN_HELP = "Frames of the planned calibration. Default: what the Model needs."


@cli.register_step("check")
def check_bench(
    lab: "Lab",
    monitor: "Monitor",
    apply: Annotated[bool, Option("--apply", help="Write the measured settings to the config.")] = False,
    plan: Annotated[int | None, Option(metavar="K", help=PLAN_HELP)] = None,
    watch_s: Annotated[float, Option(metavar="S", help="Measure drift for at least this many seconds.")] = 0,
) -> "Result":
    """Test the bench for faults, and advise how to correct them."""
    return lab.check(apply=apply, plan=plan, watch_s=watch_s, monitor=monitor)


FRAMES_HELP = "The run's total frame count. Default: until the fit stops improving."


@cli.register_step("calibrate")
def calibrate_fiber(
    lab: "Lab",
    monitor: "Monitor",
    run: RunDirectory,
    frames: Annotated[int | None, Option(metavar="K", help=FRAMES_HELP)] = None,
    model: Model = None,
    inputs: Inputs = None,
    estimate: Annotated[bool, Option("--estimate", help="Only estimate the cost. No bench is opened.")] = False,
) -> "Result":
    """Fit a Model of the fiber. Repeat the command to resume, or to add frames."""
    if estimate:
        return lab.estimate(run, frames, model=model, inputs=inputs)
    return lab.calibrate(run, frames, model=model, inputs=inputs, monitor=monitor)


@cli.register_step("refit")
def refit_model(lab: "Lab", monitor: "Monitor", run: RunDirectory, model: Model = None) -> "Result":
    """Fit a new Model to a run's stored frames. It needs no bench."""
    return lab.refit(run, model=model, monitor=monitor)


@cli.register_step("preview")
@add_placement_options
def preview_targets(
    lab: "Lab", monitor: "Monitor", run: RunDirectory, targets: Targets, placement: PlacementArguments
) -> "Result":
    """Predict how well the fiber can render the targets. It needs no bench."""
    return lab.preview(run, targets, monitor=monitor, **placement)


@cli.register_step("solve")
@add_placement_options
def solve_masks(
    lab: "Lab", monitor: "Monitor", run: RunDirectory, targets: Targets, placement: PlacementArguments
) -> "Result":
    """Compute masks for the targets without a bench, and store them for export. Their scores are predicted."""
    return lab.solve_masks(run, targets, monitor=monitor, **placement)


ROUNDS_HELP = "The maximum number of rounds. Default: 3, or 25 for the dense Model."
GOAL_HELP = "The measured correlation to reach. Default: until it stops improving."


@cli.register_step("control")
@add_placement_options
def project_targets(
    lab: "Lab",
    monitor: "Monitor",
    run: RunDirectory,
    targets: Targets,
    placement: PlacementArguments,
    rounds: Annotated[int | None, Option(metavar="I", help=ROUNDS_HELP)] = None,
    goal: Annotated[float | None, Option(metavar="R", help=GOAL_HELP)] = None,
    model: Model = None,
    resume: Annotated[bool, Option("--resume/--no-resume", help="Resume the same command if interrupted.")] = True,
) -> "Result":
    """Compute masks for the targets, and measure them. The config's `control` section changes the defaults."""
    return lab.control(run, targets, model=model, rounds=rounds, goal=goal, resume=resume, monitor=monitor, **placement)


@cli.register_step("focus")
def focus_on_pixel(lab: "Lab", monitor: "Monitor", run: RunDirectory, row: float, column: float) -> "Result":
    """Focus on a camera pixel, indexed from 0, and measure the enhancement."""
    return lab.focus(run, row, column, monitor=monitor)


@cli.register_step("play")
def play_masks(
    lab: "Lab",
    monitor: "Monitor",
    run: RunDirectory,
    rate_hz: Annotated[float, Option(metavar="F", help="The maximum number of masks per second.")] = 2,
    repeats: Annotated[int, Option(metavar="N", help="Passes through the sequence. 0 continues until Ctrl-C.")] = 1,
    step: Step = None,
    round: Annotated[int | None, Option(metavar="N", help="The round's number. Default: the best.")] = None,
) -> "Result":
    """Display the masks of a control or solve step in sequence, and measure each one."""
    return lab.play(run, step=step, round=round, rate_hz=rate_hz, repeats=repeats or None, monitor=monitor)
