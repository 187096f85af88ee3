"""The commands for a lab's own recordings, matrices and masks. None opens a bench."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from app.cli.decorators import CommandGroup, forward_arguments
from app.cli.options import Model, Overwrite, RunDirectory

if TYPE_CHECKING:
    from app.cli.step_types import Lab, Monitor, Result

cli = CommandGroup()

NewRun = Annotated[Path, Argument(metavar="RUN", help="A new or empty directory for the run.")]
Masks = Annotated[Path, Argument(metavar="MASKS", help="(K, h, w) radians: an array file, a TIFF or a directory.")]
TWO_PI_LEVEL_HELP = "The masks are grey levels, and this one gives a phase of 2π."
TwoPiLevel = Annotated[float | None, Option(metavar="LEVEL", help=TWO_PI_LEVEL_HELP)]
INPUT_SHAPE_HELP = "The macropixel grid of a flattened array. Default: square."
InputShape = Annotated[tuple[int, int] | None, Option(metavar="H W", help=INPUT_SHAPE_HELP)]
FRAME_SHAPE_HELP = "The camera's grid of a flattened array. Default: square."
FrameShape = Annotated[tuple[int, int] | None, Option(metavar="H W", help=FRAME_SHAPE_HELP)]
ORDER_HELP = "How grids were flattened. Default: rows. MATLAB's is columns."
Order = Annotated[str | None, Option(metavar="rows|columns", help=ORDER_HELP)]


FULL_SCALE_HELP = "The camera's saturation level. Default: the highest count."


@cli.register_step("import-recording")
def import_recording(
    lab: "Lab",
    monitor: "Monitor",
    run: NewRun,
    masks: Masks,
    frames: Annotated[Path, Argument(metavar="FRAMES", help="(K, H, W) counts, one frame for each mask.")],
    full_scale: Annotated[float | None, Option(metavar="COUNTS", help=FULL_SCALE_HELP)] = None,
    dark: Annotated[Path | None, Option(metavar="FILE", help="A dark frame, or a stack to average.")] = None,
    two_pi_level: TwoPiLevel = None,
    input_shape: InputShape = None,
    frame_shape: FrameShape = None,
    order: Order = None,
    masks_key: Annotated[str | None, Option(metavar="NAME", help="The masks' variable, in a file of several.")] = None,
    frames_key: Annotated[str | None, Option(metavar="NAME", help="The frames' variable, likewise.")] = None,
    model: Model = None,
) -> "Result":
    """Create a run from recorded masks and frames, and fit the Model."""
    return forward_arguments(lab.import_recording, locals())


MODES_IN_HELP = "The input mode profiles. Default: modes_in in MATRIX, if any."
MODES_OUT_HELP = "The output mode profiles. Default: modes_out in MATRIX, if any."
CONJUGATE_MODES_HELP = "The mode profiles to conjugate. Default: out, or none if they are (modes, 2, y, x)."
CHANNELS_HELP = "The array is (channels, pixels, inputs), and the channels' intensities add."
INPUT_POLARISATION_HELP = "The polarisation that the SLM drives. Default: 0."
ANALYSER_HELP = "What is in front of the camera. Default: polariser, or none for channels."
OUTPUT_POLARISATION_HELP = "The polarisation that the polariser passes. Default: 0."


@cli.register_step("import-matrix")
def import_matrix(
    lab: "Lab",
    monitor: "Monitor",
    run: NewRun,
    matrix: Annotated[Path, Argument(metavar="MATRIX", help="Complex (pixels, inputs), or (modes, modes).")],
    modes_in: Annotated[Path | None, Option(metavar="FILE", help=MODES_IN_HELP)] = None,
    modes_out: Annotated[Path | None, Option(metavar="FILE", help=MODES_OUT_HELP)] = None,
    input_shape: InputShape = None,
    frame_shape: FrameShape = None,
    order: Order = None,
    key: Annotated[str | None, Option(metavar="NAME", help="The matrix's variable, in a file of several.")] = None,
    index: Annotated[int | None, Option(metavar="N", help="The matrix's index in a series, from 0.")] = None,
    transpose: Annotated[bool, Option("--transpose", help="The array is (inputs, pixels).")] = False,
    conjugate: Annotated[bool, Option("--conjugate", help="Its phase has the opposite sign to the SLM's.")] = False,
    conjugate_modes: Annotated[str | None, Option(metavar="out|in|none", help=CONJUGATE_MODES_HELP)] = None,
    channels: Annotated[bool, Option("--channels", help=CHANNELS_HELP)] = False,
    input_polarisation: Annotated[int | None, Option(metavar="0|1", help=INPUT_POLARISATION_HELP)] = None,
    analyser: Annotated[str | None, Option(metavar="polariser|none|splitter", help=ANALYSER_HELP)] = None,
    output_polarisation: Annotated[int | None, Option(metavar="0|1", help=OUTPUT_POLARISATION_HELP)] = None,
) -> "Result":
    """Create a run from a measured transmission matrix."""
    return forward_arguments(lab.import_matrix, locals())


SETTLED_HELP = "Predict each mask independently, even if the recording's SLM had not settled."


@cli.register_step("predict")
def predict_frames(
    lab: "Lab",
    monitor: "Monitor",
    run: RunDirectory,
    masks: Masks,
    out: Annotated[Path, Argument(metavar="OUT.npy", help="The file for the float32 (K, H, W) counts.")],
    two_pi_level: TwoPiLevel = None,
    settled: Annotated[bool, Option("--settled", help=SETTLED_HELP)] = False,
    overwrite: Overwrite = False,
) -> "Result":
    """Predict the camera frames of your own masks. Nothing is measured."""
    return forward_arguments(lab.write_predictions, locals())
