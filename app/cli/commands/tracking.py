"""The commands for a fiber that moves."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from app.cli.decorators import CommandGroup, add_placement_options, forward_arguments
from app.cli.options import PlacementArguments, RunDirectory

if TYPE_CHECKING:
    from app.cli.step_types import Lab, Monitor, Result

cli = CommandGroup()

RECOVERY_FRAMES_HELP = "The maximum frame count. Default: the minimum for good images."
RecoveryFrames = Annotated[int | None, Option(metavar="K", help=RECOVERY_FRAMES_HELP)]
BEND_HELP = "From -2 to 2: 1 halves the speckle correlation with 0. For a measured series, its steps."


@cli.register_step("verify")
def verify_calibration(lab: "Lab", monitor: "Monitor", run: RunDirectory) -> "Result":
    """Test with four frames whether a run's calibration is still valid."""
    return lab.verify(run, monitor=monitor)


@cli.register_step("recover")
def recover_model(lab: "Lab", monitor: "Monitor", run: RunDirectory, frames: RecoveryFrames = None) -> "Result":
    """Update the Model after the fiber has moved."""
    return lab.recover(run, frames, monitor=monitor)


ALARM_HELP = "The alarm's correlation. Default: 0.04 below the first frame's."
RECOVER_HELP = "Without it the mask is never changed. Default: on."


@cli.register_step("hold")
@add_placement_options
def stabilize_image(
    lab: "Lab",
    monitor: "Monitor",
    run: RunDirectory,
    target: Annotated[str, Argument(metavar="TARGET", help="As for control.")],
    placement: PlacementArguments,
    index: Annotated[int | None, Option(metavar="N", help="Its index, from 0, if TARGET contains several.")] = None,
    duration_s: Annotated[float | None, Option(metavar="S", help="End after S seconds. Default: at Ctrl-C.")] = None,
    cycles: Annotated[int | None, Option(metavar="N", help="End after this many frames of the image.")] = None,
    frames: Annotated[int | None, Option(metavar="K", help="End after this many frames in total.")] = None,
    alarm: Annotated[float | None, Option(metavar="R", help=ALARM_HELP)] = None,
    rate_hz: Annotated[float | None, Option(metavar="F", help="The maximum frames per second. Default: 10.")] = None,
    recover: Annotated[bool | None, Option("--recover/--no-recover", help=RECOVER_HELP)] = None,
) -> "Result":
    """Stabilise one image on the camera while the fiber moves. The config's `hold` section changes the defaults."""
    return forward_arguments(lab.hold, {**locals(), **placement})


@cli.register_step("bend", context_settings={"ignore_unknown_options": True})  # Parse -1 as a number, not as an option.
def bend_fiber(lab: "Lab", monitor: "Monitor", amount: Annotated[float, Argument(help=BEND_HELP)]) -> "Result":
    """Bend the emulator's fiber. This sets bench.bend in the config file, which is created if necessary."""
    from app.procedures.results import BendResult

    if lab.emulated:
        lab.configure(lab.settings | {"bend": 0})  # The file's value may be out of range, and prevent opening.
    lab.bend(amount)
    lab.configure(lab.settings | {"bend": amount})
    return BendResult(emulated=True, bend=amount, file=lab.save())
