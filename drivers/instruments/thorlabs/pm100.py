"""The driver of the Thorlabs power meters that use the PM100D's SCPI commands."""

from drivers.instruments.settings import PowerMeterSettings
from drivers.instruments.visa.connection import ProtocolSpec, VisaConnection, parse_finite_float

PROTOCOL = ProtocolSpec(
    role="power meter",
    model="Thorlabs PM100A, PM100D, PM100D2, PM100D3, PM100USB, PM101, PM160 or PM400",
    write_termination="\n",
    read_termination="\n",
    identity_query="*IDN?",
    # The original PM100, with no suffix, is excluded: it takes the wavelength in metres.
    identity_pattern=r"Thorlabs, *PM(100(A|D[23]?|USB)|(101|160|400)[A-Z-]*) *,.*",
)
SAMPLE_TIME_S = 0.003  # per averaged sample; extends the timeout
OVER_RANGE_W = 1e6  # above any sensor's range. SCPI writes infinity as 9.9E37, and NaN as 9.91E37
POWER_SENSOR_FLAG = 1  # in the last field of the reply to `SYST:SENSOR:IDN?`
# The last one disables delta mode, which subtracts a stored reference from each reading.
READING_COMMANDS = ("SENS:POW:DC:UNIT W", "SENS:POW:DC:RANG:AUTO ON", "SENS:POW:REF:STAT 0")


class PM100:
    """Implements PowerMeter. Connecting sets the wavelength and averaging, and selects auto-ranged watts."""

    def __init__(self, settings: PowerMeterSettings) -> None:
        self._connection = VisaConnection(PROTOCOL, settings, slowest_command_s=SAMPLE_TIME_S * settings.averages)
        self.identity, self._create_error = self._connection.identity, self._connection.create_error
        with self._connection.close_on_error():
            self._connection.write_command("*CLS")
            self.sensor = self._identify_sensor()
            self.wavelength_nm = self._set_wavelength(settings.wavelength_nm)
            self._configure_readings(settings.averages)

    def read_power_w(self) -> float:
        """Take a new reading, in watts. Without light it can be slightly negative."""
        power_w = self._connection.query("MEAS:POW?", float)
        if not abs(power_w) < OVER_RANGE_W:
            advice = "Attenuate the beam, or check the plug."
            raise self._create_error(f"is over its range, or has lost its sensor. {advice}")
        return power_w

    def close(self) -> None:
        self._connection.close()

    def _identify_sensor(self) -> str:
        name, *details = (field.strip(' "') for field in self._connection.query("SYST:SENSOR:IDN?", str).split(","))
        if not name or name.lower() == "no sensor":
            raise self._create_error("has no sensor. Plug one in.")
        if details and details[-1].isdecimal() and not int(details[-1]) & POWER_SENSOR_FLAG:
            raise self._create_error(f"has the sensor {name}, which does not measure power. Plug in one that does.")
        return name

    def _set_wavelength(self, requested_nm: float) -> float:
        connection = self._connection
        low_nm, high_nm = (connection.query(f"SENS:CORR:WAV? {end}", parse_finite_float) for end in ("MIN", "MAX"))
        if not low_nm <= requested_nm <= high_nm:
            cause = f"has the sensor {self.sensor}, which covers {low_nm:g} to {high_nm:g} nm, not {requested_nm:g} nm."
            raise self._create_error(f"{cause} Correct `wavelength_nm`, or change the sensor.")
        connection.write_command(f"SENS:CORR:WAV {requested_nm:g}")
        actual_nm = connection.query("SENS:CORR:WAV?", parse_finite_float)
        if abs(actual_nm - requested_nm) >= 1:  # some models store only whole nanometres
            advice = "Switch it off and on."
            raise self._create_error(f"stayed at {actual_nm:g} nm when set to {requested_nm:g} nm. {advice}")
        return actual_nm

    def _configure_readings(self, averages: int) -> None:
        connection = self._connection
        for command in (*READING_COMMANDS, f"SENS:AVER:COUN {averages:d}"):
            connection.write_command(command)
            code, _, message = connection.query("SYST:ERR:NEXT?", str).partition(",")
            if code.lstrip("+") != "0":
                raise self._create_error(f"refused `{command}` with {code} {message}. Switch it off and on.")
        if connection.query("SENS:POW:DC:UNIT?", str).upper() != "W":
            raise self._create_error("would not measure in watts. Switch it off and on.")
        if connection.query("SENS:POW:REF:STAT?", parse_finite_float):
            raise self._create_error("stayed in delta mode after `SENS:POW:REF:STAT 0`. Switch it off and on.")
