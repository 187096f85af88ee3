"""Open a fiber run for a step, and derive the config that the step uses."""

from collections.abc import Iterator
from contextlib import contextmanager

from app.config.model_registry import validate_model_name
from app.config.schema import Config, ModelName
from app.config.writer import with_config_values
from app.errors import USER_FACING_ERRORS, LabError
from app.files.runs.index import is_run_directory
from app.files.runs.migrations import upgrade_emulator_settings
from app.files.runs.store import Run
from app.procedures.acquisition.history_recorder import record_history
from app.procedures.events import Monitor
from app.services.bench_factory import get_modulation, with_modulation
from app.services.bench_manager import BenchManager
from app.services.paths import PathName, expand_path
from drivers.bench.base import Bench


@contextmanager
def open_step(
    bench_manager: BenchManager, path: PathName, config: Config, monitor: Monitor, seed_if_new: int | None = None
) -> Iterator[tuple[Bench, Run]]:
    """Yield the bench and the run for a step that measures and writes.

    In order, this locks the run at `path`, starts recording its history, locks the bench of `config` and opens the
    shutter. All four are undone in reverse order when the block ends.
    """
    with open_run_for_writing(path, monitor, seed_if_new) as run, bench_manager.open_shutter(config) as bench:
        yield bench, run


@contextmanager
def open_run_for_writing(path: PathName, monitor: Monitor, seed_if_new: int | None = None) -> Iterator[Run]:
    """Lock the fiber run at `path` and record the events of `monitor` in it. `seed_if_new` creates a missing run."""
    with Run.open_locked(expand_path(path), seed_if_new=seed_if_new) as run, record_history(run, monitor):
        require_fiber_run(run)
        yield run


def open_fiber_run(path: PathName) -> Run:
    """Open the run at `path` for reading. Raises LabError if it is not a fiber run."""
    require_fiber_run(run := Run(expand_path(path)))
    return run


def find_started_run(path: PathName) -> Run | None:
    """Return the run at `path` if it is readable and has a bench record. Raises LabError for a retina run."""
    try:
        run = Run(expand_path(path))
    except USER_FACING_ERRORS:
        return None
    require_fiber_run(run)
    return run if run.manifest.bench else None


def require_fiber_run(run: Run) -> None:
    """Raise LabError if `run` belongs to the retina task."""
    if run.is_retina:
        raise LabError(f"{run.directory} is a run of the retina task, not of a fiber. Choose another directory.")


def link_imported_run(
    bench_manager: BenchManager, path: PathName, config: Config, monitor: Monitor, *, allows_moved: bool = False
) -> None:
    """If the run at `path` is an import that has not been used on a bench, verify that it matches and link the two.

    Call it before any step that drives the bench. With `allows_moved`, a fiber that has moved is accepted.
    """
    if (started_run := find_started_run(path)) and started_run.needs_link:
        from app.procedures.calibration.link import link_bench

        with Run.open_locked(expand_path(path)) as run, bench_manager.open_shutter(config) as bench:
            link_bench(bench, run, config, monitor, allows_moved=allows_moved)


def resolve_run_config(config: Config, path: PathName, inputs: str | None = None) -> Config:
    """Return the result of `apply_run_modulation`, or raise LabError if another process has locked the run.

    Call it before the bench is opened, because that process may be using the bench too.
    """
    if is_run_directory(expand_path(path)):
        Run(expand_path(path)).require_unlocked()
    return apply_run_modulation(config, path, inputs)


def apply_run_modulation(config: Config, path: PathName, inputs: str | None) -> Config:
    """Return `config` with its modulation set to `inputs`, or to that of the run at `path` if `inputs` is None.

    The modulation of a function bench is fixed. An emulator omits the effects that were added after the run was made.
    Raises LabError if the result differs from the run's modulation.
    """
    bench_record = run.manifest.bench if (run := find_started_run(path)) else None
    if run and bench_record and config.bench.driver == "emulator":
        # Not the latest step: it stores the upgraded values, so it lacks no key.
        upgrades = (upgrade_emulator_settings(step.config.get("bench", {})) for step in reversed(run.manifest.steps))
        if values := next(filter(None, upgrades), None):
            config = with_config_values(config, values)
    recorded = bench_record.renderer.modulation if bench_record else None
    if inputs:
        config = with_modulation(config, inputs.lower())
    elif recorded and config.bench.driver != "function":
        config = with_modulation(config, recorded)
    if recorded not in (None, get_modulation(config)):
        raise LabError(f"{path} was recorded with {recorded} inputs. For {get_modulation(config)}, start a new run.")
    return config


def select_model(config: Config, path: PathName, model: str | None) -> ModelName:
    """Return the validated name `model`. If it is None, return the config's Model, else the run's, else the default."""
    if model is None:
        return config.model.kind or ((run := find_started_run(path)) and run.get_model_name()) or "field"
    try:
        return validate_model_name(model.lower())
    except ValueError as error:
        raise LabError(f"{error}.") from None
