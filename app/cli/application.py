"""The `fiberpilot` command. Commands import their dependencies when they run, so that `--help` is fast."""

import gc
import json
import os
import signal
import sys
from typing import Annotated

import typer
from typer import Option

from app.cli.commands import bench, fiber, imaging, imaging_training, imports, retina, runs, tracking
from app.cli.options import ConfigFile
from app.services import process

cli = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command_module in (fiber, imports, tracking, runs, bench):
    cli.add_typer(command_module.cli)
imaging.cli.add_typer(imaging_training.cli)
cli.add_typer(imaging.cli, name="image")
cli.add_typer(retina.cli, name="retina")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"fiberpilot {version('fiberpilot')}")
        raise typer.Exit


@cli.callback(invoke_without_command=True)
def open_window(
    context: typer.Context,
    config: ConfigFile = None,
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version and exit.")] = False,
) -> None:
    """Project images through a multimode fiber. With no command, open the window."""
    if context.invoked_subcommand:
        if config:
            context.fail(f"--config follows the command's name: fiberpilot {context.invoked_subcommand} --config FILE")
        return
    gc.disable()  # Garbage collection would take a fifth of the window's start-up time.
    from app.errors import USER_FACING_ERRORS, LabError
    from app.gui.window_lab import create_window_lab

    try:
        if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"))):
            advice = "`fiberpilot demo` needs none, and --help lists the commands."
            raise LabError(f"There is no display for the window. {advice}")
        lab = create_window_lab(config)
        process.load_cpp_runtime()
        from app.gui.application import show_window

        show_window(lab, [signal.SIGINT, *process.TERMINATION_SIGNALS])
    except (*USER_FACING_ERRORS, ImportError) as error:
        from app.cli.runner import exit_with_error

        exit_with_error(str(error))
    finally:
        gc.enable()


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    process.install_interrupt_handlers()
    with process.redirect_library_stdout():
        try:
            # Expansion on Windows would treat a[1].png as a pattern, and $5 in a note as an environment variable.
            cli(windows_expand_args=False)
        except SystemExit as exit_request:
            # The parser reports a usage error only on standard error, so repeat it as JSON.
            if "--json" in sys.argv and (format_message := getattr(exit_request.__context__, "format_message", None)):
                print(json.dumps({"error": format_message()}))
            if exit_request.code == process.EXIT_INTERRUPTED:
                process.exit_immediately(process.EXIT_INTERRUPTED)
            raise
