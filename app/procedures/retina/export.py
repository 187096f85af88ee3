"""Export reduced stimuli as array files for other programs."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from app.errors import LabError
from app.files.export.directory import ExportDirectory
from app.files.export.writers import ARRAY_FORMATS, ExportResult, StreamedArray, check_format
from app.files.formats.image_stack import count_images_per_block
from app.files.retina.array_discovery import read_stimulus
from app.files.retina.movie_stream import Movie
from app.files.runs.retina_reader import RetinaStepReader
from app.procedures import checkpoints
from app.procedures.events import Monitor
from app.procedures.messages import describe_retina_system, list_retina_warnings
from app.procedures.retina.dataset import iter_normalized_frames, limit_blas_threads
from drivers.types import Real
from models.core.compute import ComputeContext
from models.retina.clips import CLIP_FRAME_COUNT, resample_frames
from models.retina.layers import NETWORK_PRESETS
from models.retina.vae import FrameReducer

MAX_CONTRAST_RATIO = 4  # relative to the training contrast; above it, a stimulus is assumed to be in other units


@limit_blas_threads()
@checkpoints.wrap_out_of_memory_errors("Close other programs that use the GPU, and export again.")
def export_stimuli(
    reader: RetinaStepReader, destination: ExportDirectory, file_format: str, stimulus: Path | None, monitor: Monitor
) -> ExportResult:
    """Write the codes and the reduced movie of the best round's Actor to `destination`.

    The movie is read from the file `stimulus`, or is the held-out movie if that is None. Raises LabError if the
    stimulus is not in the units of the training movie.
    """
    check_format(file_format, ARRAY_FORMATS)
    is_cpu_only = reader.step.config["compute"]["device"] == "cpu"
    result, device = reader.result, ComputeContext.from_names("cpu" if is_cpu_only else "auto", "float32").device
    (low, high), shape = result.span, result.frame_shape
    weights = checkpoints.load_weights(reader.run, reader.step, f"actor-{result.round:03}", device)
    reducer = FrameReducer.from_state(weights, NETWORK_PRESETS[result.preset]).requires_grad_(False)
    movie = read_stimulus(stimulus, shape) if stimulus else None
    frame_count = len(movie.frame_range) if movie else result.held_out_frames

    codes = _encode_movie(reducer, movie, result.span, monitor) if movie else reader.read_codes()

    def iter_reduced_blocks() -> Iterator[Real]:
        for start in range(0, frame_count, step := min(count_images_per_block(*shape), CLIP_FRAME_COUNT)):
            monitor.report_progress("Writing the reduced movie", start / frame_count)
            frames = reducer.decoder(torch.from_numpy(codes[None, start : start + step]).to(device))[0]
            yield resample_frames(frames.mul_(high - low).cpu().numpy(), shape) + np.float32(low)

    arrays = {"codes": StreamedArray((frame_count, result.bottleneck), [codes])}
    arrays["reduced"] = StreamedArray((frame_count, *shape), iter_reduced_blocks())
    if not (movie or result.recording):
        arrays["original"] = StreamedArray((frame_count, *shape), reader.iter_original_blocks())
    frames = f"all of {movie.name} in {stimulus.name}" if movie and stimulus else result.held_out
    files = [f"{name}.{file_format}" for name in arrays]
    context = {"step": reader.step.number, "caveat": describe_retina_system(result)}
    context |= {"warnings": list_retina_warnings(result), "frames": frames, "files": files}
    metadata = result.model_dump(exclude={"rounds", "frames"}) | context
    write_functions = (partial(array.write_to, name=name, file_format=file_format) for name, array in arrays.items())
    writers = zip(files, write_functions, strict=True)
    written = destination.write_files("stimuli.json", metadata, writers, inputs=[stimulus] if stimulus else [])
    return ExportResult.model_validate(metadata | written)


def _encode_movie(reducer: FrameReducer, movie: Movie, value_range: tuple[float, float], monitor: Monitor) -> Real:
    """Return the (T, code_size) codes of `movie`. Raises LabError if its mean or contrast suggests other units."""
    standardization, (low, high) = reducer.encoder.standardised, value_range
    codes, offset, moments = np.empty((len(movie.frame_range), reducer.code_size), np.float32), 0, np.zeros(2)
    height, width = standardization.mean.shape
    for block in iter_normalized_frames(movie, value_range, (height, width)):
        moments += np.array([block.mean(dtype=float), np.square(block, dtype=float).mean()]) * len(block) / len(codes)
        for frames in torch.from_numpy(block.clip(0, 1)).to(standardization.mean.device).split(CLIP_FRAME_COUNT):
            codes[offset : (offset := offset + len(frames))] = reducer.encoder(frames[None])[0].cpu().numpy()
            monitor.report_progress("Reducing the stimulus", offset / len(codes))
    mean, contrast = moments[0], np.sqrt(max(moments[1] - moments[0] ** 2, 0))
    trained_mean = float(standardization.mean.mean())
    trained_contrast = float((standardization.contrast**2 + standardization.mean.var(correction=0)).sqrt())
    # A low-contrast movie with the same mean is accepted.
    mean_tolerance = 2 * min(contrast, trained_contrast) + trained_contrast / 10
    if contrast > MAX_CONTRAST_RATIO * trained_contrast or abs(mean - trained_mean) > mean_tolerance:
        actual = f"{low + mean * (high - low):.4g} ± {contrast * (high - low):.3g}"
        expected = f"{low + trained_mean * (high - low):.4g} ± {trained_contrast * (high - low):.3g}"
        mismatch = f"The stimulus's values are {actual}, but the Actor learned from {expected}."
        raise LabError(f"{mismatch} Use the same units.")
    return codes
