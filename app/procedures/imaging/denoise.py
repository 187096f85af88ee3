"""Train a low-light denoiser on exposure pairs, render its filters, and apply it."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from app.config.schema import Config
from app.errors import LabError
from app.files.export.checkpoint import DenoiserMetadata, NetworkSettings, load_checkpoint
from app.files.formats.hdf5 import Arrays
from app.procedures import checkpoints
from app.procedures.events import Monitor
from app.procedures.imaging.weights import export_weights, restore_weights
from drivers.types import Real
from models.core.metrics import compute_pearson
from models.inverse.convolutional import Design
from models.inverse.denoising import Denoiser, ExposureModel, blur_frames, compute_psnr, find_best_blur_width

OUT_OF_MEMORY_ADVICE = "Use fewer pairs, or set compute.device to cpu."
HELD_OUT_FRACTION, MAX_SAMPLED_PIXELS, EXAMPLE_SIDE_PX = 0.2, 2**21, 256
MAX_DISPLAYED_ACTIONS = 4


def create_design(settings: NetworkSettings) -> Design:
    """Return the architecture for `settings`. Raises LabError if `order` must divide `filters` and does not."""
    if settings.network in ("group", "equivariant", "learned-group") and settings.filters % settings.order:
        raise LabError(f"filters must be a multiple of the order, {settings.order}, got {settings.filters}.")
    shared_fields = settings.model_dump(include={"filters", "side", "layers", "order", "closure", "tied"})
    return Design(settings.network, momentum=not settings.ista, **shared_fields)


@checkpoints.wrap_out_of_memory_errors(OUT_OF_MEMORY_ADVICE)
def train_denoiser(
    short: Real, long: Real, settings: NetworkSettings, config: Config, emulated: bool, monitor: Monitor
) -> tuple[DenoiserMetadata, Arrays, dict[str, Real]]:
    """Train on `short` and `long` exposures (N, H, W). Return the metadata, the weights, and images by title.

    The last fifth of the pairs, or of the rows of a single pair, is held out for the scores. Raises LabError if the
    exposures are unusable or the training diverges.
    """
    design, compute = create_design(settings), checkpoints.select_compute(config)
    noisy, clean = (torch.from_numpy(frames).to(compute.device) for frames in (short, long))
    axis = 1 if len(noisy) == 1 else 0
    split_index = [min(round((1 - HELD_OUT_FRACTION) * noisy.shape[axis]), noisy.shape[axis] - 1)]
    if (clean == clean.max()).sum() > 2 + len(clean):  # a repeated maximum is the camera's full scale
        clean = clean.masked_fill(clean == clean.max(), torch.nan)
    (noisy, test_noisy) = noisy.tensor_split(split_index, axis)
    (clean, test_clean) = clean.tensor_split(split_index, axis)
    model = _fit_exposure_model(*(_subsample_frames(frames) for frames in (noisy, clean)))
    clean, test_clean = model.ratio * clean + model.offset, model.ratio * _subsample_frames(test_clean) + model.offset
    denoiser = Denoiser(design, model.black, model.gain, model.floor).to(compute.device)
    test_noisy = _subsample_frames(test_noisy)
    progress = monitor.create_progress_callback("Training the denoiser", "model")
    denoiser.fit(noisy, clean, settings.steps, progress=progress)

    progress = monitor.create_progress_callback("Scoring the denoiser")
    width = find_best_blur_width(_subsample_frames(noisy), _subsample_frames(clean), progress)
    denoised = denoiser.denoise_frames(test_noisy, compute, progress)
    if not denoised.isfinite().all():
        raise LabError("The denoiser's training diverged. Try another network, or fewer layers.")
    blurred, window = blur_frames(test_noisy, width), (0, *_find_brightest_window(test_clean[0]))
    rotated = denoiser.denoise_frames(test_noisy[:1].rot90(1, (1, 2)), compute, progress)[0].rot90(-1)
    metadata = DenoiserMetadata(
        emulated=emulated,
        settings=settings,
        black=model.black,
        gain=model.gain,
        floor=model.floor,
        ratio=model.ratio,
        brightest=_compute_peak_level(short),
        pairs=len(short),
        noisy_db=compute_psnr(test_noisy, test_clean),
        blurred_db=compute_psnr(blurred, test_clean),
        blur_px=width,
        denoised_db=compute_psnr(denoised, test_clean),
        equivariance_error=float((rotated - denoised[0]).norm() / (denoised[0] - model.black).norm().clamp(min=1e-30)),
    )
    stages = {"Short exposure": test_noisy, "Gaussian blur": blurred, "Denoised": denoised, "Long exposure": test_clean}
    full_scale = model.ratio * float(long.max())
    examples = {title: (frames[window] - model.black).nan_to_num(full_scale) for title, frames in stages.items()}
    panels = {title: frames.cpu().numpy() for title, frames in examples.items()} | render_filter_panels(denoiser)
    return metadata, export_weights(denoiser), panels


def load_denoiser(path: Path) -> tuple[DenoiserMetadata, Denoiser]:
    """Return the metadata and the network of the denoiser file at `path`."""
    metadata, weights = load_checkpoint(path, DenoiserMetadata)
    denoiser = Denoiser(create_design(metadata.settings), metadata.black, metadata.gain, metadata.floor)
    return metadata, restore_weights(denoiser, weights, path)


@checkpoints.wrap_out_of_memory_errors(OUT_OF_MEMORY_ADVICE)
def apply_denoiser(
    metadata: DenoiserMetadata, denoiser: Denoiser, frames: Real, config: Config, monitor: Monitor
) -> tuple[Real, list[str]]:
    """Return the denoised `frames` (N, H, W), and a warning if their counts differ from the training data."""
    compute = checkpoints.select_compute(config)
    progress = monitor.create_progress_callback("Denoising")
    denoised = denoiser.to(compute.device).denoise_frames(torch.from_numpy(frames), compute, progress)
    relative_peak = (_compute_peak_level(frames) - metadata.black) / max(metadata.brightest - metadata.black, 1e-30)
    dark_level = float(np.quantile(frames[:: -(-len(frames) // 8)], 0.02))
    is_mismatched = not 0.1 < relative_peak < 4 or dark_level > metadata.brightest
    warning = "The counts of these frames differ from the training data. Use the same camera settings and dark level."
    return denoised.numpy(), [warning] if is_mismatched else []


@torch.no_grad()
def render_filter_panels(denoiser: Denoiser) -> dict[str, Real]:
    """Return images by title: the decoder's filters, one orbit or group per row, and the first learned actions."""
    bank, design = denoiser.network.last, denoiser.network.design
    column_count = design.order if design.kind not in ("plain", "dense-sparse") else math.ceil(design.filters**0.5)
    panels, actions = {"Filters": _tile_images(bank.compute_filters(), column_count)}, bank.actions()
    return panels if actions is None else panels | {"Group matrices": _tile_images(actions[:MAX_DISPLAYED_ACTIONS], 2)}


def _fit_exposure_model(short: Tensor, long: Tensor) -> ExposureModel:
    """Fit the exposure model. Raises LabError unless `short` is a noisier exposure of the same scenes as `long`."""
    is_valid = long.isfinite()
    short, long = short[is_valid], long[is_valid]
    if len(long) < 100 or long.min() == long.max() or short.min() == short.max():
        raise LabError("These exposures are blank, saturated or too small to learn from.")
    correlation = float(compute_pearson(short[None] / short.std(), long[None] / long.std()))
    model = ExposureModel.from_pixels(short, long)
    if correlation < max(0.03, 5 / len(long) ** 0.5):
        advice = "Check that they are pairs, in the same order."
        raise LabError(f"The short and the long exposures are uncorrelated. {advice}")
    if correlation > 0.99999:
        raise LabError("The short and the long exposures are the same frames, so there is no noise to learn.")
    if _compute_roughness(short.flatten()) < 0.9 * _compute_roughness(long.flatten()):
        raise LabError("The long exposures are noisier than the short ones. Check whether they are swapped.")
    return model


def _compute_roughness(values: Tensor) -> float:
    return float(values.diff().std() / values.std())


def _subsample_frames(frames: Tensor) -> Tensor:
    """Return evenly spaced `frames` with about MAX_SAMPLED_PIXELS pixels in total, or at least one frame."""
    return frames[:: -(-frames.numel() // MAX_SAMPLED_PIXELS)]


def _compute_peak_level(frames: Real) -> float:
    return float(np.quantile(frames[:: -(-frames.size // MAX_SAMPLED_PIXELS)], 0.999))


def _find_brightest_window(frame: Tensor) -> tuple[slice, slice]:
    """Return the slices of a window around the brightest region, small enough for the noise to be visible."""
    peak = (int(frame.nansum(1 - axis).argmax()) for axis in (0, 1))
    limits = (side - EXAMPLE_SIDE_PX for side in frame.shape)
    starts = (max(0, min(index - EXAMPLE_SIDE_PX // 2, limit)) for index, limit in zip(peak, limits, strict=True))
    rows, columns = (slice(start, start + EXAMPLE_SIDE_PX) for start in starts)
    return rows, columns


def _tile_images(tiles: Tensor, column_count: int) -> Real:
    """Arrange `tiles` (N, h, w) in a grid, each scaled to [−1, 1] and separated by NaN."""
    tiles = tiles / tiles.abs().amax((1, 2), keepdim=True).clamp(min=1e-30)
    padded = torch.nn.functional.pad(tiles, (0, 1, 0, 1, 0, -len(tiles) % column_count), value=torch.nan)
    grid = padded.view(-1, column_count, *padded.shape[1:]).transpose(1, 2)
    return grid.flatten(2).flatten(0, 1)[:-1, :-1].cpu().numpy()
