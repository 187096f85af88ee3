"""`Lab`, the facade that scripts, the command line and the window use. It only delegates, to `app.services`.

Importing this module does not load torch, so that the window and `export` start quickly.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import wraps
from inspect import isfunction
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, get_args

from app.config.schema import Config
from app.procedures.diagnostics.results import CheckResult
from app.reporting.text.results import Result, describe_result
from app.services import imaging, imaging_training, imports, process, stored_runs
from app.services.bench_factory import describe_bench
from app.services.bench_manager import BenchManager
from app.services.bench_setup import SetupService
from app.services.calibration import CalibrationService
from app.services.config_store import ConfigStore
from app.services.device_discovery import scan_devices
from app.services.imaging import ImagingService
from app.services.imaging_training import ImagingTrainingService
from app.services.imports import ImportService
from app.services.laser_controller import LaserController
from app.services.paths import PathName
from app.services.projection import ProjectionService
from app.services.retina import RetinaService
from drivers.bench.base import Bench

P = ParamSpec("P")
R = TypeVar("R")


def _delegate(component: str, method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], R]:
    """Return a Lab method that calls `method` on the attribute `component`, with the same signature and docstring."""

    @wraps(method)
    def call_component(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return method(getattr(self, component), *args, **kwargs)

    return call_component


class Lab:
    """One bench and its config. Use it as a context manager, or call `close`, to release the devices.

    A step is a call that takes a `monitor`. It blocks until it is done, and only one step can use the bench at a time.
    If the monitor stops it, it saves its frames and raises `Stopped`. A step that does not converge raises nothing, and
    returns a result whose `converged` is false.

    In array shapes, (h, w) is the SLM's grid of macropixels, and (H, W) is the camera frame.

    Args:
        config: The path of a config file, or a `Config`. Default: `lab_config.yaml` in the working directory if it
            exists, and otherwise the built-in emulator.

    Raises:
        LabError: The config file is missing or invalid.
    """

    def __init__(self, config: PathName | Config | ConfigStore | None = None) -> None:
        process.install_shutter_handlers()
        process.warn_of_abandoned_shutters()
        self._store = store = config if isinstance(config, ConfigStore) else ConfigStore(config)
        self._bench_manager = bench_manager = BenchManager(store)
        self._laser = LaserController(store)
        self._setup = SetupService(store, bench_manager, self._laser)
        self._calibration = CalibrationService(store, bench_manager)
        self._projection = ProjectionService(store, bench_manager, self._calibration)
        self._imports = ImportService(store, bench_manager)
        self._imaging = ImagingService(store, bench_manager)
        self._training = ImagingTrainingService(store, bench_manager)
        self._retina = RetinaService(store)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Lab: {self.config_error or describe_bench(self.config)}>"

    # Config and devices
    configure = _delegate("_setup", SetupService.configure_bench)
    save = _delegate("_store", ConfigStore.save_bench_section)
    reload = _delegate("_setup", SetupService.reload_config)
    scan = staticmethod(scan_devices)
    connect = _delegate("_setup", SetupService.connect_devices)
    snap = _delegate("_setup", SetupService.take_snapshot)
    set_shutter = _delegate("_setup", SetupService.set_shutter)
    check = _delegate("_setup", SetupService.check_bench)
    apply = _delegate("_setup", SetupService.apply_check)
    laser_on = _delegate("_laser", LaserController.turn_on)
    laser_off = _delegate("_laser", LaserController.turn_off)
    laser_status = _delegate("_laser", LaserController.get_status)
    bend = _delegate("_bench_manager", BenchManager.set_bend)
    close = _delegate("_bench_manager", BenchManager.close_bench)

    # Calibration
    estimate = _delegate("_calibration", CalibrationService.estimate_cost)
    calibrate = _delegate("_calibration", CalibrationService.calibrate_fiber)
    refit = _delegate("_calibration", CalibrationService.refit_model)
    verify = _delegate("_calibration", CalibrationService.verify_calibration)
    recover = _delegate("_calibration", CalibrationService.recover_model)

    # Projection
    control = _delegate("_projection", ProjectionService.project_targets)
    preview = _delegate("_projection", ProjectionService.preview_targets)
    solve_masks = _delegate("_projection", ProjectionService.solve_masks)
    hold = _delegate("_projection", ProjectionService.stabilize_image)
    focus = _delegate("_projection", ProjectionService.focus_light)
    play = _delegate("_projection", ProjectionService.play_masks)
    demo = _delegate("_projection", ProjectionService.run_demo)

    # Stored runs
    export = staticmethod(stored_runs.export_results)
    open = staticmethod(stored_runs.open_run)
    compare = staticmethod(stored_runs.compare_runs)
    set_notes = staticmethod(stored_runs.set_notes)

    # A lab's own arrays
    import_recording = _delegate("_imports", ImportService.import_recording)
    import_matrix = _delegate("_imports", ImportService.import_matrix)
    predict_frames = _delegate("_imports", ImportService.predict_frames)
    write_predictions = _delegate("_imports", ImportService.write_predictions)
    measure_frames = _delegate("_imports", ImportService.measure_frames)
    get_transmission_matrix = staticmethod(imports.get_transmission_matrix)
    get_matrix_metadata = staticmethod(imports.get_matrix_metadata)

    # Compressive imaging
    image = _delegate("_imaging", ImagingService.reconstruct_from_arrays)
    record_patterns = _delegate("_imaging", ImagingService.record_patterns)
    measure_sample = _delegate("_imaging", ImagingService.measure_sample)
    image_again = _delegate("_imaging", ImagingService.reconstruct_from_run)
    image_demo = _delegate("_imaging", ImagingService.run_demo)
    stored_image = staticmethod(imaging.read_stored_image)
    save_image = staticmethod(imaging.save_image)
    learn_prior = _delegate("_training", ImagingTrainingService.learn_prior)
    record_pairs = _delegate("_training", ImagingTrainingService.record_pairs)
    train_denoiser = _delegate("_training", ImagingTrainingService.train_denoiser)
    open_denoiser = staticmethod(imaging_training.open_denoiser)
    denoise = _delegate("_training", ImagingTrainingService.denoise_frames)
    learn_codes = _delegate("_training", ImagingTrainingService.learn_codes)

    # Retina
    retina = _delegate("_retina", RetinaService.learn_stimuli)
    retina_demo = _delegate("_retina", RetinaService.run_demo)

    @property
    def config(self) -> Config:
        """The active config."""
        return self._store.config

    @config.setter
    def config(self, config: Config) -> None:
        self._store.config = config

    @property
    def file(self) -> Path:
        """The absolute path of the config file, which may not exist yet."""
        return self._store.path

    @property
    def config_error(self) -> str | None:
        """Why the config file did not load. It is None except in the window, which opens despite an invalid file."""
        return self._store.load_error

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of the active `bench` section, with only the keys that are set explicitly."""
        return deepcopy(self._store.bench_section)

    @property
    def unsaved(self) -> bool:
        """Whether `settings` has changed since it was loaded or saved."""
        return self._store.has_unsaved_changes

    @property
    def emulated(self) -> bool:
        """Whether the bench is the emulator."""
        return self._store.is_emulated

    @property
    def bench(self) -> Bench:
        """The bench driver, which is opened on first use."""
        return self._bench_manager.get_bench()

    @property
    def checked(self) -> CheckResult | None:
        """The latest result of `check` for the active `bench` section."""
        return self._bench_manager.latest_check

    @property
    def shutter_open(self) -> bool:
        """Whether the shutter is open, failed to confirm closing, or was left open by a killed process."""
        return self._bench_manager.is_shutter_open()

    @property
    def laser_may_be_on(self) -> bool:
        """Whether the laser was turned on or reported emission, and has not reported being off since."""
        return self._laser.emitting_laser is not None

    @property
    def bends(self) -> tuple[float, float]:
        """The minimum and maximum `amount` for `bend`. Raises LabError if the bench is not the emulator."""
        return self._bench_manager.get_bend_range()

    @property
    def bent(self) -> float:
        """The current bend of the emulated fiber, or 0 for any other bench."""
        return self._bench_manager.get_bend()


# Make help() show each delegating method under its public name.
for _name, _member in vars(Lab).items():
    if isfunction(_member):
        _member.__name__, _member.__qualname__ = _name, f"Lab.{_name}"

# Make IPython and Jupyter display each result as the command line prints it. The result classes cannot do this
# themselves, because the formatters are in a higher layer.
for _result_type in get_args(Result):
    _result_type._repr_pretty_ = lambda result, printer, is_cycle: printer.text(describe_result(result))
