"""The commands of the retina task, which use no bench."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from app.cli.decorators import CommandGroup, without_lab
from app.cli.options import DemoDirectory, OutputDirectory, Overwrite, RunDirectory

if TYPE_CHECKING:
    from app.cli.step_types import Lab, Monitor, Result

GROUP_HELP = "Learn low-dimensional stimuli that evoke the same retinal responses as the originals."
cli = CommandGroup(no_args_is_help=True, help=GROUP_HELP)

Bottleneck = Annotated[int | None, Option(metavar="1|4|9", help="Values per frame; also 16, 25 or 36. Default: 9.")]
PRESET_HELP = "The network sizes. Use a GPU for `paper`. Default: quick."
Preset = Annotated[str | None, Option(metavar="quick|paper", help=PRESET_HELP)]
Rounds = Annotated[int | None, Option(metavar="I", help="The maximum number of rounds. Default: 3.")]
Seed = Annotated[int | None, Option(metavar="N", help="The random seed of the emulated retina and its movies.")]
Proxy = Annotated[bool, Option("--proxy", help="Use a proxy that is fitted to a recording of the emulated retina.")]


@cli.register_step("demo")
def run_demo(
    lab: "Lab",
    monitor: "Monitor",
    out: DemoDirectory = None,
    bottleneck: Bottleneck = None,
    preset: Preset = None,
    rounds: Rounds = None,
    seed: Seed = None,
    proxy: Proxy = False,
) -> "Result":
    """Learn reduced stimuli for the emulated retina, and save a figure."""
    settings = {"bottleneck": bottleneck, "preset": preset, "rounds": rounds, "seed": seed}
    return lab.retina_demo(out, proxy=proxy, monitor=monitor, **settings)


PICTURES_HELP = "Files or directories for the movies. Default: built-in photographs."
RECORDING_HELP = "Stimulus and spikes (.npz, .mat or HDF5) to fit a proxy to."


@cli.register_step("learn")
def learn_stimuli(
    lab: "Lab",
    monitor: "Monitor",
    run: RunDirectory,
    pictures: Annotated[list[str] | None, Argument(metavar="[IMAGES]...", help=PICTURES_HELP)] = None,
    recording: Annotated[Path | None, Option(metavar="FILE", help=RECORDING_HELP)] = None,
    bottleneck: Bottleneck = None,
    preset: Preset = None,
    rounds: Rounds = None,
    goal: Annotated[float | None, Option(metavar="FRACTION", help="Stop at this fraction of the ceiling.")] = None,
    minutes: Annotated[float | None, Option(metavar="M", help="Length of the training movie. Default: 20.")] = None,
    seed: Seed = None,
    proxy: Proxy = False,
) -> "Result":
    """Learn reduced stimuli for the emulated retina, or for a proxy of a recorded one."""
    settings = {"bottleneck": bottleneck, "preset": preset, "rounds": rounds, "goal": goal, "minutes": minutes}
    return lab.retina(run, pictures or (), recording=recording, proxy=proxy, seed=seed, monitor=monitor, **settings)


STIMULUS_HELP = "Reduce the `stimulus` in this file. Default: the held-out movie."


@cli.register_step("export", without_lab)
def export_stimuli(
    monitor: "Monitor",
    run: RunDirectory,
    out: OutputDirectory,
    format: Annotated[str, Option(metavar="npy|mat|h5", help="The file format.")] = "npy",
    stimulus: Annotated[Path | None, Option(metavar="FILE", help=STIMULUS_HELP)] = None,
    step: Annotated[int | None, Option(metavar="N", help="The step's number. Default: the latest.")] = None,
    overwrite: Overwrite = False,
) -> "Result":
    """Write the reduced stimuli and their codes."""
    from app.lab import Lab

    options: dict[str, Any] = {"stimulus": stimulus, "step": step, "overwrite": overwrite}
    return Lab.export(run, out, format.lower(), what="stimuli", monitor=monitor, **options)
