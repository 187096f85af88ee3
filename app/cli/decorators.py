"""Decorators that add shared options to a command, and run it as a step.

Typer derives a command's options from its signature, so each decorator hides the parameters that it supplies, and
appends the options that it consumes. A typical command:

    @cli.register_step("verify")
    def verify(lab: "Lab", monitor: "Monitor", run: RunDirectory) -> "Result":
        return lab.verify(run, monitor=monitor)
"""

from collections.abc import Callable, Collection
from functools import partial, update_wrapper
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from app.cli.options import ConfigFile, IgnoredConfigFile, Json, parse_placement_options

if TYPE_CHECKING:
    from app.cli.step_types import Monitor, Result

Command = Callable[..., "Result"]
StepWrapper = Callable[[Command], Callable[..., None]]
F = TypeVar("F", bound=Callable[..., Any])


def with_lab(command: Command, *, prefers_emulator: bool = False) -> Callable[..., None]:
    """Add `--config` and `--json` to `command`, and pass it `lab` and `monitor`, as `run_in_lab` does."""

    def run_command(config: ConfigFile = None, json: Json = False, **arguments: Any) -> None:
        run_in_lab(partial(command, **arguments), config, json, prefers_emulator=prefers_emulator)

    return _merge_signatures(run_command, command, ("lab", "monitor"), run_command)


with_demo_lab = partial(with_lab, prefers_emulator=True)


def without_lab(command: Command) -> Callable[..., None]:
    """Add `--json` and an ignored `--config` to `command`, and pass it `monitor`. It never exits as not converged."""

    def run_command(config: IgnoredConfigFile = None, json: Json = False, **arguments: Any) -> None:
        from app.cli.runner import run_step

        run_step(partial(command, **arguments), json)

    return _merge_signatures(run_command, command, ("monitor",), run_command)


class CommandGroup(typer.Typer):
    """A group of commands whose help is plain text."""

    def __init__(self, **options: Any) -> None:
        super().__init__(rich_markup_mode=None, **options)

    def register_step(self, name: str, wrap: StepWrapper = with_lab, **options: Any) -> Callable[[Command], object]:
        """Return a decorator that applies `wrap` to a command and adds it as `name`, with Typer's `options`."""
        return lambda command: self.command(name, **options)(wrap(command))


def add_placement_options(command: Command) -> Command:
    """Add the options of `parse_placement_options` to `command`, and pass it their result as `placement`.

    Apply it below `with_lab`, so that an invalid value is reported like any other error of the step.
    """

    def run_command(*injected: Any, **arguments: Any) -> "Result":
        options = {name: arguments.pop(name) for name in signature(parse_placement_options).parameters}
        return command(*injected, **arguments, placement=parse_placement_options(**options))

    return _merge_signatures(run_command, command, ("placement",), parse_placement_options)


def run_in_lab(command: Command, config: Path | None, as_json: bool, *, prefers_emulator: bool = False) -> None:
    """Run `command(lab, monitor)` as a step in a Lab of the file `config`, and exit with 3 if it did not converge.

    With `prefers_emulator`, the built-in emulator replaces a real bench that only the default config file names.
    """
    from app.cli.runner import EXIT_NOT_CONVERGED, run_step
    from app.config.schema import Config
    from app.lab import Lab

    def run_command(monitor: "Monitor") -> "Result":
        with Lab(config) as lab:
            return command(Lab(Config()) if prefers_emulator and not (config or lab.emulated) else lab, monitor)

    if not run_step(run_command, as_json).converged:
        raise typer.Exit(EXIT_NOT_CONVERGED)


def forward_arguments(method: Command, arguments: dict[str, Any]) -> "Result":
    """Call the Lab `method` with `arguments`, the `locals()` of a command whose parameters have the method's names."""
    return method(**{name: value for name, value in arguments.items() if name != "lab"})


def _merge_signatures(wrapper: F, command: Command, hidden: Collection[str], option_source: Callable[..., Any]) -> F:
    """Give `wrapper` the name, help and parameters of `command`, except `hidden`, plus those of `option_source`."""
    parameters = [parameter for name, parameter in signature(command).parameters.items() if name not in hidden]
    options = signature(option_source).parameters.values()
    parameters += [option for option in options if option.kind != Parameter.VAR_KEYWORD]
    update_wrapper(wrapper, command)
    wrapper.__annotations__ = {}  # Typer would otherwise evaluate the names that are imported only for type checking.
    wrapper.__dict__["__signature__"] = Signature([p.replace(kind=Parameter.KEYWORD_ONLY) for p in parameters])
    return wrapper
