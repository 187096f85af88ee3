"""The lifetime of a Lab's bench: opening, locking and closing its devices, and tracking its shutter."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from app.config.schema import Config
from app.errors import LabError
from app.procedures.diagnostics.results import CheckResult
from app.services.bench_factory import apply_active_area_change, as_emulator, list_device_names, open_bench
from app.services.config_store import BenchSection, ConfigStore
from drivers.bench.base import Bench
from drivers.bench.lock import lock_devices
from drivers.emulator.settings import MAX_BEND, validate_bend
from drivers.instruments.open_shutters import list_abandoned_shutters
from drivers.types import BenchError, Shape


class BenchManager:
    """Opens the bench on first use, and keeps it open until its settings change, it fails, or it is closed.

    Attributes:
        latest_check: The latest check of the configured bench, or None.
        frame_shape: The (H, W) shape of the configured bench's latest snapshot, or None.
    """

    def __init__(self, store: ConfigStore) -> None:
        self.latest_check: CheckResult | None = None
        self.frame_shape: Shape | None = None
        self._store = store
        self._selected_config = store.config  # Differs from the store's while a run overrides the modulation.
        self._bench: Bench | None = None
        self._device_locks = ExitStack()  # Held for as long as a bench with the `devices` driver is open.
        self._bend_override: float | None = None  # Takes precedence over the emulator's `bench.bend`.
        self._measured_bend_range: tuple[float, float] | None = None
        self._was_shutter_left_open = False  # The state of the shutter when the bench was last closed.

    def get_bench(self) -> Bench:
        """Return the bench of the selected config, opening it if necessary. Raises BenchError if that fails."""
        self._store.require_loaded()
        if not self._bench:
            config, config_directory = self._selected_config, self._store.path.parent
            with ExitStack() as stack:
                stack.enter_context(lock_devices(list_device_names(config, config_directory)))
                self._bench = open_bench(config, config_directory)
                if config.bench.driver == "devices":  # A function bench is locked only during a step.
                    self._device_locks = stack.pop_all()
            if self._bend_override is not None:
                as_emulator(self._bench).set_bend(self._bend_override)
        return self._bench

    def close_bench(self) -> None:
        """Close the shutter and the devices, and release their locks. A later call reopens the bench.

        Raises:
            BenchError: A device failed to close.
        """
        bench, self._bench = self._bench, None
        if bench:
            try:
                bench.close()
            finally:
                self._was_shutter_left_open = bool(bench.is_shutter_open)
                self._device_locks.close()

    def select_config(self, config: Config) -> None:
        """Use `config` for the bench from now on. An open bench is closed, unless only its active area differs."""
        previous = self._selected_config
        if config.bench != previous.bench and not apply_active_area_change(self._bench, previous, config):
            self.close_bench()
        self._selected_config = config

    def activate_config(self, config: Config, bench_section: BenchSection) -> None:
        """Make `config` the store's active config. If its bench differs, discard the state of the previous bench."""
        if config.bench != self._store.config.bench:
            self.latest_check = self.frame_shape = self._bend_override = self._measured_bend_range = None
        self.select_config(config)
        self._store.config, self._store.bench_section = config, bench_section

    @contextmanager
    def lock_bench(self, config: Config) -> Iterator[Bench]:
        """Yield the bench of `config` for exclusive use. A BenchError closes it, so that the next call reopens it."""
        self.select_config(config)
        with lock_devices(list_device_names(config, self._store.path.parent), self):
            bench = self.get_bench()
            try:
                yield bench
            except BenchError as error:
                try:
                    self.close_bench()
                except BenchError as close_error:
                    raise BenchError(f"{error} {close_error}") from error
                raise

    @contextmanager
    def open_shutter(self, config: Config) -> Iterator[Bench]:
        """Yield the locked bench of `config`, with its shutter open for the duration of the block."""
        with self.lock_bench(config) as bench:
            bench.begin_acquisition()
            try:
                yield bench
            except BenchError:
                raise  # lock_bench closes the whole bench, including the shutter.
            except BaseException:
                bench.end_acquisition()
                raise
            bench.end_acquisition()

    def is_shutter_open(self) -> bool:
        """Return whether the shutter is open, failed to confirm closing, or was left open by a killed process."""
        if bench := self._bench:
            return bool(bench.is_shutter_open)
        settings = self._store.config.bench
        shutter = settings.shutter if settings.driver == "devices" else None
        is_abandoned = shutter and any(record.device == shutter.visa_name for record in list_abandoned_shutters())
        return self._was_shutter_left_open or bool(is_abandoned)

    def get_bend_range(self) -> tuple[float, float]:
        """Return the minimum and maximum bend of the emulated fiber. Raises LabError for any other bench."""
        settings = self._store.config.bench
        if settings.driver != "emulator":
            raise LabError(f"Only the emulator's fiber can be bent by software, but bench.driver is {settings.driver}.")
        if not settings.matrix:
            return -MAX_BEND, MAX_BEND
        self._measured_bend_range = self._measured_bend_range or as_emulator(self.get_bench()).fiber.bend_range
        return self._measured_bend_range

    def get_bend(self) -> float:
        """Return the current bend of the emulated fiber, or 0 for any other bench."""
        if self._bend_override is not None:
            return self._bend_override
        settings = self._store.config.bench
        return settings.bend if settings.driver == "emulator" else 0

    def set_bend(self, amount: float) -> None:
        """Bend the emulated fiber without changing the config. It may be called from any thread, even during a step.

        Args:
            amount: The bend, within `Lab.bends`. A bend of 1 halves the speckle correlation with a bend of 0. For a
                measured series of matrices, the unit is one step of the series.

        Raises:
            LabError: The bench is not the emulator.
            BenchError: `amount` is out of range.
        """
        validate_bend(amount, self.get_bend_range())
        self._bend_override = amount
        if bench := self._bench:
            as_emulator(bench).set_bend(amount)


@dataclass(frozen=True)
class BenchService:
    """The two components that every service with access to the bench receives from its Lab."""

    store: ConfigStore
    bench_manager: BenchManager
