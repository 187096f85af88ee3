"""Switch the laser and read its status. No other module starts emission."""

from dataclasses import asdict
from pathlib import Path
from typing import Literal

from app.config.schema import DEFAULT_CONFIG_PATH, read_yaml, validate_settings
from app.errors import LabError
from app.procedures.results import LaserResult
from app.services.config_store import ConfigStore
from drivers.instruments.settings import ExternalLaserSettings, LaserSettings, connect_laser
from drivers.registry import is_external_section

LaserAction = Literal["on", "off", "status"]
AnyLaser = LaserSettings | ExternalLaserSettings


class LaserController:
    """Controls the configured laser, and remembers an emitting one so that it can be turned off after a config change.

    Attributes:
        emitting_laser: The laser that was turned on or reported emission, and has not reported being off since.
    """

    def __init__(self, store: ConfigStore) -> None:
        self._store = store
        self.emitting_laser: AnyLaser | None = None

    @property
    def configured_laser(self) -> AnyLaser | None:
        bench = self._store.config.bench
        return bench.laser if bench.driver == "devices" else None

    def turn_on(self, power_mw: float | None = None) -> LaserResult:
        """Start the laser's emission. No other call starts it, and closing the Lab does not stop it.

        Args:
            power_mw: The setpoint in mW, at most `bench.laser.max_power_mw`. Default: the current setpoint.

        Returns:
            The laser's status afterwards.

        Raises:
            LabError: No laser is configured, or the laser of an earlier config is still on.
            BenchError: The laser does not respond, or `power_mw` is out of range.
        """
        if self.get_status().on and self.emitting_laser != self.configured_laser:
            raise LabError("The laser of the earlier settings is still on. Turn it off first.")
        self.emitting_laser = self.configured_laser  # Set first, because a command that fails may still take effect.
        return self._run_action("on", power_mw)

    def turn_off(self) -> LaserResult:
        """Stop the laser's emission, even if the config no longer names the laser that this Lab turned on.

        Returns:
            The laser's status afterwards.

        Raises:
            LabError: No laser is configured.
            BenchError: The laser does not respond.
        """
        return self._run_action("off")

    def get_status(self) -> LaserResult:
        """Read the laser's status.

        Returns:
            Whether it is on, its setpoint and measured power in mW, its wavelength in nm, and any warnings.

        Raises:
            LabError: No laser is configured.
            BenchError: The laser does not respond.
        """
        return self._run_action("status")

    def _run_action(self, action: LaserAction, power_mw: float | None = None) -> LaserResult:
        """Address the emitting laser if it is a different device from the configured one, and otherwise the latter."""
        laser, emitting = self.configured_laser, self.emitting_laser
        if emitting and not (laser and laser.visa_name == emitting.visa_name and laser.channel == emitting.channel):
            laser = emitting
        result = run_laser_action(laser, self._store.path.parent, action, power_mw)
        self.emitting_laser = laser if result.on else None
        return result


def read_laser_settings(path: Path | None) -> AnyLaser | None:
    """Read only `bench.laser` from the config file `path`, so that an error in another key cannot keep the laser on."""
    section = read_yaml(path or DEFAULT_CONFIG_PATH, strict=False)
    for key in ("bench", "laser"):
        section = section.get(key) if isinstance(section, dict) else None
    settings_type: type[AnyLaser] = ExternalLaserSettings if is_external_section(section) else LaserSettings
    return validate_settings(settings_type, section, "In bench.laser: ") if section else None


def run_laser_action(
    settings: AnyLaser | None, config_directory: Path, action: LaserAction, power_mw: float | None = None
) -> LaserResult:
    """Connect to the laser of `settings`, perform `action`, and return the status. Raises LabError if it is None."""
    if not settings:
        raise LabError("The config names no laser. Add bench.laser to a bench of driver `devices`.")
    with connect_laser(settings, config_directory) as laser:
        if action == "on":
            if isinstance(settings, ExternalLaserSettings):  # the built-in driver enforces the limit itself
                requested_mw = laser.get_status().setpoint_mw if power_mw is None else power_mw
                if not 0 <= requested_mw <= settings.max_power_mw:
                    raise LabError(f"power_mw must be 0 to {settings.max_power_mw:g}, got {requested_mw:g}.")
            laser.turn_on(power_mw)
        elif action == "off":
            laser.turn_off()
        status = laser.get_status()
    conditions = [
        (status.asleep, "It is in sleep mode, which `fiberpilot laser on` ends."),
        (status.warming_up, "It is warming up."),
        (status.in_safety_delay, "It is in its safety delay, and will emit within seconds."),
        (status.interlock_open, "Its interlock is open."),
        (status.key_at_standby, "Its key is at standby."),
        (status.autostart, "It is set to emit as soon as it has power."),
        (status.setpoint_mw > settings.max_power_mw, "Its setpoint is above bench.laser.max_power_mw."),
        (status.faults, f"It reports a fault: {', '.join(status.faults)}."),
    ]
    warnings = [warning for condition, warning in conditions if condition]
    return LaserResult.model_validate(asdict(status) | {"max_power_mw": settings.max_power_mw, "warnings": warnings})
