"""A bench that calls one function of the lab's own acquisition code: (B, h, w) masks -> (B, H, W) frames."""

import inspect
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field, field_validator

from drivers.bench.base import Bench, BenchSettings, RawExposure, RawFrame
from drivers.external_code import import_attribute, is_import_path, wrap_external_errors
from drivers.slm.panel.geometry import Modulation, Panel
from drivers.types import MAX_FRAME_SIDE, MIN_FRAME_SIDE, BenchError, InputSide, Real


class FunctionSettings(BenchSettings):
    """The `bench` section for `driver: function`."""

    driver: Literal["function"]
    function: str  # module:function
    input_shape: tuple[InputSide, InputSide]
    full_scale: float = Field(gt=0)  # counts at saturation
    modulation: Modulation = "phase"
    exposure: float = Field(default=1, gt=0, le=1)  # multiplies the function's `exposure` argument
    batch: int | None = Field(default=None, ge=1, le=4096)  # masks per call

    @field_validator("function")
    @classmethod
    def _check_import_path(cls, text: str) -> str:
        if not is_import_path(text):
            raise ValueError("write it as module:function, such as my_rig:measure for measure() in my_rig.py")
        return text


class FunctionBench(Bench):
    """Calls the lab's function and validates its frames. The exposure can be set if it has an `exposure` parameter."""

    def __init__(self, settings: FunctionSettings, config_directory: Path) -> None:
        """Import `settings.function` from `config_directory` or `sys.path`, or raise BenchError."""
        self.input_shape, self.batch_size = settings.input_shape, settings.batch
        self.nominal_full_scale = settings.full_scale
        self.panel = Panel(modulation=settings.modulation)
        self.configured_tuning = settings.create_tuning(settings.phase_curve, dimming=settings.exposure)
        self.apply_tuning(self.configured_tuning)
        self._name, self._last_mask = settings.function, np.zeros(self.input_shape, np.float32)
        self._function = import_attribute(settings.function, config_directory)
        if not callable(self._function):
            raise BenchError(f"{self._name} is not a function.")
        self.can_set_exposure = "exposure" in inspect.signature(self._function).parameters
        if settings.exposure != 1 and not self.can_set_exposure:
            raise BenchError(f"bench.exposure is set, but {self._name} takes no `exposure` keyword.")

    def measure_frames(self, masks: Real, exposure: float = 1.0, *, raw: bool = False) -> tuple[Real, Real]:
        name, options = self._name, {"exposure": exposure * self.tuning.dimming} if self.can_set_exposure else {}
        if not raw:
            self._last_mask, masks = masks[-1].astype(np.float32), self.panel.convert_to_commands(masks)
        with wrap_external_errors(f"{name} failed"):
            # Copy in both directions: the function may modify its argument or reuse its output buffer.
            frames = np.array(self._function(masks.astype(np.float32), **options))
        if frames.dtype.kind not in "uif":
            raise BenchError(f"{name} must return an array of real counts, but returned {frames.dtype} values.")
        if frames.ndim != 3 or len(frames) != len(masks):
            expected = f"frames of shape ({len(masks)}, H, W) for masks of shape {masks.shape}"
            raise BenchError(f"{name} must return {expected}, but returned {frames.shape}.")
        if not all(MIN_FRAME_SIDE <= side <= MAX_FRAME_SIDE for side in frames.shape[1:]):
            limits = f"{MIN_FRAME_SIDE} to {MAX_FRAME_SIDE}"
            raise BenchError(f"{name} returned frames of shape {frames.shape[1:]}. Each side must be {limits}.")
        if not np.isfinite(frames).all():
            raise BenchError(f"{name} returned NaN or infinite counts.")
        dose = self.get_dose(exposure, exposure) if self.can_set_exposure else 1.0
        return frames.astype(np.float32, copy=False), np.full(len(masks), dose)

    def capture_raw_frame(self, mask: Real | None, exposure_s: RawExposure) -> RawFrame:
        masks = (self._last_mask if mask is None else mask)[None].repeat(1 + self.tuning.lag_frames, 0)
        return RawFrame(self.measure_frames(masks)[0][-1], self.full_scale)
