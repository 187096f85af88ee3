"""The Lab calls that configure, inspect and check a bench. None of them uses a run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from app.config.schema import Config, validate_settings
from app.config.writer import to_plain_data
from app.errors import LabError
from app.procedures.acquisition.snapshot import capture_snapshot
from app.procedures.diagnostics.results import CheckResult
from app.procedures.events import Monitor
from app.procedures.results import ConnectionResult, SnapshotResult
from app.services.bench_factory import describe_device_responses
from app.services.bench_manager import BenchService
from app.services.laser_controller import LaserController
from drivers.bench.base import RawExposure

MAX_WATCH_S = 24 * 3600
MAX_FRAME_COUNT = 999_999_999


@dataclass(frozen=True)
class SetupService(BenchService):
    """Changes the bench's settings, and tests its devices."""

    laser: LaserController

    def configure_bench(self, bench: Mapping[str, Any]) -> None:
        """Replace the active `bench` section. The config file is unchanged until `save` is called.

        Args:
            bench: The whole section, with the same keys as in the config file.

        Raises:
            LabError: A key or a value is invalid.
        """
        config = validate_settings(Config, self.store.config.model_dump() | {"bench": bench})
        self.bench_manager.activate_config(config, to_plain_data(bench))

    def reload_config(self) -> None:
        """Read the config file again, discarding unsaved settings.

        Raises:
            LabError: The file is missing or invalid. The active config is then unchanged.
        """
        self.bench_manager.activate_config(*self.store.read_file())
        self.store.mark_saved()

    def connect_devices(self) -> ConnectionResult:
        """Reopen every device and query it. The shutter stays closed.

        Returns:
            The response of each device, as text.

        Raises:
            BenchError: A device cannot be opened, does not respond, or is in use by another process.
        """
        self.bench_manager.close_bench()
        responses = describe_device_responses(self.store.config, self.take_snapshot("flat"))
        if self.laser.configured_laser:
            responses["Laser"] = "answers, and is " + ("on" if self.laser.get_status().on else "off")
        return ConnectionResult(emulated=self.store.is_emulated, devices=responses)

    def take_snapshot(
        self, pattern: str | ArrayLike | None = None, *, period: float = 4, exposure_s: RawExposure = None
    ) -> SnapshotResult:
        """Display a test pattern and capture one frame. The shutter is neither opened nor closed.

        Args:
            pattern: "flat", "checkerboard", "grating", "lens", "random", or an (h, w) mask as `export` writes it.
                Default: the SLM is unchanged.
            period: The period of the pattern, in macropixels.
            exposure_s: The exposure in seconds, or "auto" to match it to the intensity. Default: unchanged.

        Returns:
            The (H, W) `frame` in counts, its statistics, and the power meter's reading in W.

        Raises:
            LabError: An argument is invalid.
            BenchError: A device failed.
        """
        with self.bench_manager.lock_bench(self.store.config) as bench:
            snapshot = capture_snapshot(bench, pattern, period, exposure_s)
        self.bench_manager.frame_shape = snapshot.frame.shape[0], snapshot.frame.shape[1]
        return snapshot

    def set_shutter(self, is_open: bool) -> None:
        """Open or close the shutter. It closes at the end of the next step, and when the Lab is closed.

        Args:
            is_open: The requested state.

        Raises:
            BenchError: The shutter does not respond.
        """
        with self.bench_manager.lock_bench(self.store.config) as bench:
            bench.set_shutter(is_open)

    def check_bench(
        self, *, apply: bool = False, plan: int | None = None, watch_s: float = 0, monitor: Monitor | None = None
    ) -> CheckResult:
        """Measure the bench's lag, exposure, phase response, speckle statistics and drift.

        Args:
            apply: Whether to pass the result to `Lab.apply`.
            plan: The frame count of the planned calibration, over which the drift is extrapolated. Default: the
                count that the Model needs.
            watch_s: The minimum duration of the drift measurement, in seconds.
            monitor: Receives events, and can stop the step.

        Returns:
            The measurements, the `findings` (faults, each with advice), and the `settings` that would correct them.

        Raises:
            LabError: `plan` or `watch_s` is out of range.
            BenchError: A device failed.
        """
        validate_frame_count("plan", plan)
        if not 0 <= watch_s <= MAX_WATCH_S:
            raise LabError(f"watch_s must be between 0 and {MAX_WATCH_S:,} s, got {watch_s}.")
        from app.procedures.diagnostics.check import check_bench

        with self.bench_manager.open_shutter(self.store.config) as bench:
            result = check_bench(bench, self.store.config, plan, watch_s, monitor or Monitor())
            self.bench_manager.latest_check = result
        return self.apply_check(result) if apply else result

    def apply_check(self, checked: CheckResult) -> CheckResult:
        """Activate the settings that a check measured, and write them to the config file.

        The file is not written if the Lab was created without one, or has unsaved settings.

        Args:
            checked: A result of `check`.

        Returns:
            A copy of `checked` with `applied` set, or `checked` itself if it has no settings.

        Raises:
            LabError: Another program has changed the file's `bench` section, or the file cannot be written.
        """
        if not checked.settings:
            return checked
        self.bench_manager.activate_config(*self.store.merge_values(checked.settings))
        self.bench_manager.latest_check = checked
        return checked.model_copy(update={"applied": True})


def validate_frame_count(parameter: str, frame_count: int | None) -> None:
    """Raise a LabError that names `parameter` if `frame_count` is given and out of range."""
    if frame_count is not None and not 0 < frame_count <= MAX_FRAME_COUNT:
        raise LabError(f"{parameter} must be a positive number of frames up to {MAX_FRAME_COUNT:,}, got {frame_count}.")
