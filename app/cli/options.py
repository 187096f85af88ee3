"""The arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

from typer import Argument, Option

from app.config.model_registry import AMPLITUDE_MODEL_OPTIONS, MODEL_SELECTION_ADVICE, MODELS

if TYPE_CHECKING:
    from app.files.layout import Layout

RunDirectory = Annotated[Path, Argument(metavar="RUN", help="The run directory.")]
DemoDirectory = Annotated[Path | None, Option(metavar="RUN", help="The run directory. Default: a new one in runs/.")]
OutputDirectory = Annotated[Path, Argument(metavar="OUT", help="The output directory.")]
CONFIG_FILE_HELP = "Default: lab_config.yaml in this directory, else the built-in emulator."
ConfigFile = Annotated[Path | None, Option("--config", metavar="FILE", help=CONFIG_FILE_HELP)]
IgnoredConfigFile = Annotated[Path | None, Option("--config", metavar="FILE", help="Ignored by this command.")]
MODEL_HELP = f"{MODEL_SELECTION_ADVICE} Default: the run's, or field."
Model = Annotated[str | None, Option(metavar="|".join(MODELS), help=MODEL_HELP)]
INPUTS_HELP = f"The SLM's modulation. Amplitude needs {AMPLITUDE_MODEL_OPTIONS}."
Inputs = Annotated[str | None, Option(metavar="phase|amplitude", help=INPUTS_HELP)]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing output files.")]
Step = Annotated[int | None, Option(metavar="N", help="The number of a control or solve step. Default: the latest.")]
TARGETS_HELP = "Images, arrays, IDX files, directories, digits:COUNT, text:WORDS or spots:N. FILE:squared for a field."
Targets = Annotated[list[str], Argument(metavar="TARGETS...", help=TARGETS_HELP)]


class PlacementArguments(TypedDict):
    """The keyword arguments that `preview`, `solve_masks`, `control` and `hold` of a Lab have in common."""

    placement: str | None
    layout: "Layout"
    light_weight: float | None


PLACEMENT_HELP = "Fit targets inside the core (default), or pixel for pixel."
REGION_HELP = "The lit region for the targets, if the frame has several. Default: 1."
LIGHT_WEIGHT_HELP = "0 to 1. Higher trades correlation for brightness. Default: 0.003."


def parse_placement_options(
    placement: Annotated[str | None, Option(metavar="core|frame", help=PLACEMENT_HELP)] = None,
    scale: Annotated[float | None, Option(metavar="S", help="The targets' size, where 1 just fits the core.")] = None,
    rotate: Annotated[float | None, Option(metavar="DEGREES", help="Rotate the targets anticlockwise.")] = None,
    down: Annotated[float | None, Option(metavar="D", help="Shift the targets down, in core radii.")] = None,
    across: Annotated[float | None, Option(metavar="A", help="Shift the targets right, in core radii.")] = None,
    invert: Annotated[bool, Option("--invert", help="Invert the targets' intensity.")] = False,
    region: Annotated[str | None, Option(metavar="N|each", help=REGION_HELP)] = None,
    light_weight: Annotated[float | None, Option(metavar="W", help=LIGHT_WEIGHT_HELP)] = None,
) -> PlacementArguments:
    """Convert the placement options to Lab arguments. `add_placement_options` adds these parameters to a command."""
    from app.config.schema import override_settings
    from app.files.layout import Layout

    transform = {"scale": scale, "angle_deg": rotate, "down": down, "across": across}
    layout = override_settings(Layout(), invert=invert, region=region, **transform)
    return {"placement": placement, "layout": layout, "light_weight": light_weight}
