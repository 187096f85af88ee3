"""The commands that find, test and switch the bench's devices."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from app.cli.decorators import CommandGroup, without_lab
from app.cli.options import ConfigFile, Json

if TYPE_CHECKING:
    from app.cli.step_types import Lab, Monitor, Result
    from app.services.laser_controller import LaserAction

cli = CommandGroup()
laser_cli = CommandGroup(help="Switch the laser. No other command starts its emission.")
cli.add_typer(laser_cli, name="laser")

PRODUCER_HELP = "A GenTL producer (.cti). Default: all on GENICAM_GENTL64_PATH."
Producer = Annotated[Path | None, Option(metavar="FILE", help=PRODUCER_HELP)]
Backend = Annotated[str, Option(metavar="NAME", help="A pyvisa backend, such as @py. Default: automatic.")]
LaserPower = Annotated[float | None, Option(metavar="P", help="Default: the laser's current setpoint.")]


@cli.register_step("connect")
def connect_devices(lab: "Lab", monitor: "Monitor") -> "Result":
    """Open every device, and print its response. The shutter stays closed."""
    return lab.connect()


@cli.register_step("snap")
def take_snapshot(
    lab: "Lab",
    monitor: "Monitor",
    pattern: Annotated[str, Option(metavar="flat|checkerboard|grating|lens|random", help="The SLM's mask.")] = "random",
    period: Annotated[float, Option(metavar="P", help="The pattern's period, in macropixels.")] = 4,
    exposure_s: Annotated[float | None, Option(metavar="S", help="In seconds. Default: automatic.")] = None,
    dark: Annotated[bool, Option("--dark", help="Leave the shutter closed.")] = False,
    out: Annotated[Path | None, Option(metavar="FILE.tif", help="Save the frame's counts in a new file.")] = None,
) -> "Result":
    """Display a test pattern, capture one frame, and read the power."""
    import tifffile

    from app.atomic import write_atomically
    from app.errors import LabError

    if out and (out.exists() or out.suffix.lower() not in (".tif", ".tiff")):
        raise LabError(f"--out must name a new .tif file, which {out} is not.")
    if not dark and lab.bench.is_shutter_open is not None:
        lab.set_shutter(True)
    snapshot = lab.snap(pattern.lower(), period=period, exposure_s="auto" if exposure_s is None else exposure_s)
    if out:
        tifffile.imwrite(buffer := io.BytesIO(), snapshot.frame, metadata=snapshot.model_dump())
        with write_atomically(out) as stream:
            stream.write(buffer.getvalue())
    return snapshot


@cli.register_step("devices", without_lab)
def list_devices(monitor: "Monitor", producer: Producer = None, backend: Backend = "") -> "Result":
    """List monitors, cameras and VISA instruments. The search may broadcast on the network."""
    from app.lab import Lab

    return Lab.scan(producer, backend)


@laser_cli.command("on")
def turn_laser_on(power_mw: LaserPower = None, config: ConfigFile = None, json: Json = False) -> None:
    """Start emission, at no more than bench.laser.max_power_mw. It stays on when the command ends."""
    _run_laser_step("on", config, json, power_mw)


@laser_cli.command("off")
def turn_laser_off(config: ConfigFile = None, json: Json = False) -> None:
    """Stop emission."""
    _run_laser_step("off", config, json)


@laser_cli.command("status")
def print_laser_status(config: ConfigFile = None, json: Json = False) -> None:
    """Print whether the laser is emitting, and its power."""
    _run_laser_step("status", config, json)


def _run_laser_step(action: "LaserAction", config: Path | None, as_json: bool, power_mw: float | None = None) -> None:
    """Perform `action` without a Lab, so that an error elsewhere in the config cannot keep the laser on."""
    from app.cli.runner import run_step
    from app.services.laser_controller import read_laser_settings, run_laser_action

    def run_command(monitor: "Monitor") -> "Result":
        settings = read_laser_settings(config)
        return run_laser_action(settings, config.parent.resolve() if config else Path.cwd(), action, power_mw)

    run_step(run_command, as_json)
