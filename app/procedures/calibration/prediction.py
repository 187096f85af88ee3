"""Predict the camera frames of a user's masks with a run's Model."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from app.atomic import write_atomically
from app.config.schema import Config
from app.files import resource_limits
from app.files.export.writers import StreamedArray
from app.files.formats.frames import ArraySource
from app.files.formats.image_stack import count_images_per_block
from app.files.imports.mask_arrays import read_masks
from app.files.runs.store import Run
from app.procedures import checkpoints
from app.procedures.calibration.structure import is_unsettled
from app.procedures.events import Monitor
from app.procedures.results import PredictionResult
from app.procedures.validation.fiber import load_valid_model
from drivers.types import Real
from models.fiber.transmission.field_vae import FieldVAE


class FramePredictor:
    """Predicts (T, H, W) counts on the camera's pixels, at the calibration's exposure, one block at a time."""

    def __init__(
        self, run: Run, config: Config, masks: ArraySource, two_pi_level: float | None, settled: bool, monitor: Monitor
    ) -> None:
        """`two_pi_level` is the value in `masks` that means 2π. `settled` ignores a fitted SLM settling effect."""
        self._calibration, self._model, self._tracker = load_valid_model(run, config)
        record, self._imported, self._monitor = run.manifest.bench, run.manifest.imported, monitor
        assert record
        self._is_emulated, self._is_sequence = record.emulated, is_unsettled(self._model) and not settled
        self._max_count = self._imported.full_scale if self._imported and self._imported.is_saturated else None
        commands = read_masks(masks, record.input_shape, record.renderer.modulation, two_pi_level, self._imported)
        has_response = isinstance(self._model, FieldVAE) and self._model.response is not None
        # A fitted SLM response already includes the grey-to-phase curve.
        self._masks = torch.from_numpy(commands if has_response else record.renderer.convert_from_arrays(commands))
        height, width = self._model.binning.bad_pixels.shape
        self.shape = len(commands), height, width

    def compute_frames(self) -> Real:
        """Return all frames as one array. Raises LabError if they do not fit in free memory."""
        advice = "Pass fewer masks, or write to a file."
        resource_limits.check_free_memory(4 * math.prod(self.shape), f"{self.shape[0]:,} predicted frames", advice)
        frames = np.empty(self.shape, np.float32)
        StreamedArray(self.shape, self._generate_blocks()).fill_array(frames)
        return frames

    def write_frames(self, path: Path) -> PredictionResult:
        """Stream the frames to the .npy file `path`. Raises LabError if they do not fit on the disk."""
        resource_limits.check_disk_space(path.parent, 4 * math.prod(self.shape), f"{self.shape[0]:,} predicted frames")
        with write_atomically(path) as stream:
            StreamedArray(self.shape, self._generate_blocks()).write_to(stream, "predicted", "npy")
        return PredictionResult(
            emulated=self._is_emulated,
            file=path,
            shape=self.shape,
            is_sequence=self._is_sequence,
            is_clipped=self._max_count is not None,
            warnings=checkpoints.list_model_warnings(self._calibration, self._tracker),
        )

    def _generate_blocks(self) -> Iterator[Real]:
        model, masks, imported = self._model, self._masks, self._imported
        scale, offset = (imported.field_scale**2, imported.black_level) if imported else (1.0, 0.0)
        block_size = count_images_per_block(*self.shape[1:])
        for start in range(0, len(masks), block_size):
            self._monitor.report_progress("Predicting the frames", start / len(masks))
            rows = torch.arange(start, min(start + block_size, len(masks)))
            previous_rows = (rows - 1).clamp(min=0) if self._is_sequence else rows
            with torch.no_grad(), checkpoints.wrap_out_of_memory_errors():
                frames = model.binning.expand_images(model.predict_sequence(masks[rows], masks[previous_rows]))
            yield frames.clamp_(0, self._max_count).mul_(scale).add_(offset).cpu().numpy()
