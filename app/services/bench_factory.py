"""Open and describe the bench in a config. A driver's libraries are imported only when its bench is opened."""

import importlib
import math
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, cast, get_args

import numpy as np

from app.config.schema import Config
from app.config.writer import with_config_values
from app.errors import LabError
from app.files.target_sources.placement import TargetRenderer
from app.files.target_sources.target import Target
from app.procedures.results import SnapshotResult
from drivers.bench.base import Bench
from drivers.bench.device_bench import DeviceBench
from drivers.bench.devices import open_device_bench
from drivers.bench.function_bench import FunctionBench
from drivers.registry import ExternalSettings
from drivers.slm.panel.geometry import Modulation
from drivers.types import Real, Shape

if TYPE_CHECKING:
    from drivers.emulator.devices import EmulatedBench

# Rough values for time and memory estimates before a bench is open.
DEFAULT_FRAME_SHAPE, DEFAULT_FRAME_TIME_S = (512, 512), 0.05
EMULATED_PIXEL_TIME_S = 5e-8


def open_bench(config: Config, config_directory: Path) -> Bench:
    """Open `config.bench`, with relative paths starting from `config_directory`, or raise BenchError."""
    settings = config.bench
    if settings.driver == "function":
        return FunctionBench(settings, config_directory)
    if settings.driver == "devices":
        return open_device_bench(settings, config_directory)

    from drivers.emulator.devices import EmulatedBench

    if settings.matrix:
        matrix = settings.matrix.model_copy(update={"file": config_directory / settings.matrix.file.expanduser()})
        settings = settings.model_copy(update={"matrix": matrix})
    return EmulatedBench(settings)


def list_device_names(config: Config, config_directory: Path) -> list[str]:
    """Return a lock name for each device of the bench, which is the same in every config that uses that device."""
    settings = config.bench
    if settings.driver == "emulator":  # each process has its own emulator
        return []
    if settings.driver == "function":
        path = _find_module_file(settings.function.partition(":")[0], config_directory)
        return [f"the acquisition code in {path.resolve()}"] if path else []
    slm = settings.slm
    if isinstance(slm, ExternalSettings):
        names = [f"the SLM {slm.visa_name}"]
    elif slm.driver == "slmpy-remote":
        names = [f"the SLM at {slm.host}:{slm.port}"]
    else:
        names = ["the SLM monitor" if slm.monitor is None else f"the SLM monitor {slm.monitor}"]
    if serial := getattr(settings.camera, "serial", None):
        names.append(f"the camera {serial}")
    instruments = settings.shutter, settings.power_meter, settings.sample_meter
    return names + [f"the instrument {instrument.visa_name}" for instrument in instruments if instrument]


def _find_module_file(module: str, config_directory: Path) -> Path | None:
    """Locate the top-level package of `module` without importing it, as an import may open the devices."""
    package = module.partition(".")[0]
    importlib.invalidate_caches()
    spec = PathFinder.find_spec(package, [str(config_directory), *sys.path])
    if spec and (location := spec.origin or next(iter(spec.submodule_search_locations or ()), None)):
        return Path(location)
    return Path(file) if (file := getattr(sys.modules.get(package), "__file__", None)) else None


def as_emulator(bench: Bench) -> "EmulatedBench":
    """Return `bench`, which must be emulated, with the emulator's type."""
    assert bench.is_emulated
    return cast("EmulatedBench", bench)


def create_emulated_sample(config: Config, bench: Bench, sample: str | Target) -> tuple[str, Real]:
    """Return the name and (H, W) transmission of `sample` ("beads", "chart" or an image), fitted to the fiber core.

    It covers the first of several cores. The sample is in front of a splitter, so both of its images show it.
    """
    import torch

    from drivers.emulator import samples
    from models.fiber.preprocessing.regions import find_regions

    assert config.bench.driver == "emulator"
    emulator = as_emulator(bench)
    regions = find_regions(envelope := torch.from_numpy(emulator.compute_envelope()))
    shape, core = (len(envelope), envelope.shape[1]), regions[0] if len(regions) > 1 else emulator.locate_core()
    if isinstance(sample, Target):
        image = TargetRenderer([sample], shape, core).render_batch([0])[0]
    elif sample == "chart":
        image = samples.render_resolution_chart(shape, core)
    else:
        relative_diameter = 2 * samples.BEAD_DIAMETER_UM / config.bench.fiber.core_um
        image = samples.render_beads(shape, core, relative_diameter, config.bench.seed)
    return sample.name if isinstance(sample, Target) else sample, np.tile(image, emulator.fiber.image_count)


def apply_active_area_change(bench: Bench | None, bench_config: Config, config: Config) -> bool:
    """If `config` differs from `bench_config` only in the active area, update the open `bench` and return True.

    The devices stay open, so that the area can be aligned in the live view.
    """
    old, new = bench_config.bench, config.bench
    if not (isinstance(bench, DeviceBench) and old.driver == "devices" and new.driver == "devices"):
        return False
    if is_area_change := old.with_active_area_of(new) == new:
        bench.set_active_area(*new.panel.compute_active_area(new.input_shape))
    return is_area_change


def get_nominal_properties(config: Config) -> tuple[Shape, Shape | None, float]:
    """Return the mask shape, the frame shape (None if unknown) and the estimated seconds per frame, from `config`."""
    settings = config.bench
    if settings.driver == "function":
        return settings.input_shape, None, DEFAULT_FRAME_TIME_S
    if settings.driver == "devices":
        if isinstance(camera := settings.camera, ExternalSettings):  # its keys are not validated until it is opened
            return settings.input_shape, None, settings.settle_s + DEFAULT_FRAME_TIME_S
        frame_shape = (camera.roi.height_px, camera.roi.width_px) if camera.roi else None
        return settings.input_shape, frame_shape, settings.settle_s + (camera.exposure_s or 0) + DEFAULT_FRAME_TIME_S
    height, width = settings.camera.frame_shape
    has_two_images = settings.camera.polariser == "splitter" and settings.fiber.polarisation_mixing > 0
    frame_shape = height, 2 * width if has_two_images else width
    return settings.slm.input_shape, frame_shape, EMULATED_PIXEL_TIME_S * math.prod(frame_shape) + 0.001


def describe_device_responses(config: Config, snapshot: SnapshotResult) -> dict[str, str]:
    """Return, by device label, a description of how each device responded while `snapshot` was captured."""
    settings, (height, width) = config.bench, snapshot.frame.shape
    peak = f"{snapshot.peak:,.0f} of {snapshot.full_scale:,.0f}"
    responses = {"Function" if settings.driver == "function" else "SLM": "accepted a mask"}
    responses["Camera"] = f"returned a frame of {height} × {width} pixels, with a peak of {peak} counts"
    if snapshot.shutter_open is not None:
        responses["Shutter"] = "is closed"
    if settings.driver == "devices" and settings.sample_meter:
        responses["Sample meter"] = "responds"
    if snapshot.power_w is not None:
        responses["Power meter"] = f"reads {1000 * snapshot.power_w:.3g} mW"
    return responses


def get_modulation(config: Config) -> Modulation:
    """Return whether the bench's masks are "phase" or "amplitude"."""
    return config.bench.slm.modulation if config.bench.driver == "emulator" else config.bench.modulation


def with_modulation(config: Config, inputs: str) -> Config:
    """Return `config` with its modulation set to `inputs`, "phase" or "amplitude".

    The emulator and a panel with a grating support both. Raises LabError if `inputs` is unknown, or differs from the
    fixed modulation of a function bench.
    """
    if inputs not in get_args(Modulation):
        raise LabError(f"Unknown inputs {inputs!r}. Choose one of: {', '.join(get_args(Modulation))}.")
    if inputs == get_modulation(config):
        return config
    if config.bench.driver == "function":
        advice = f"If its function takes {inputs} masks, set bench.modulation to {inputs}."
        raise LabError(f"This bench modulates {config.bench.modulation}. {advice}")
    key = "bench.slm.modulation" if config.bench.driver == "emulator" else "bench.modulation"
    return with_config_values(config, {key: inputs})


def describe_bench(config: Config) -> str:
    """Return a one-line description of the bench's drivers."""
    settings = config.bench
    if settings.driver == "function":
        return f"function {settings.function}"
    if settings.driver == "devices":
        panel = settings.panel.preset or "SLM"
        return f"{panel} through {settings.slm.driver}, and a camera through {settings.camera.driver}"
    if settings.matrix:
        return f"emulator, playing {settings.matrix.file.name}"
    return f"emulator, {settings.preset} preset"
