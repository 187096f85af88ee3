"""The bits of a Coherent OBIS laser's status and fault words."""

from enum import IntFlag

CONSTANT_POWER_MODE = "CWP"


class StatusBit(IntFlag):
    """The bits of the reply to `SYST:STAT?`."""

    FAULT = 1 << 0
    EMISSION = 1 << 1
    READY = 1 << 2
    SAFETY_DELAY = 1 << 4
    HARDWARE_FAULT = 1 << 5
    WARM_UP = 1 << 8
    KEY_AT_STANDBY = 1 << 25
    INTERLOCK_OPEN = 1 << 26


# By bit index in the reply to `SYST:FAUL?`.
FAULT_NAMES = {
    0: "base plate temperature",
    1: "diode temperature",
    2: "internal temperature",
    3: "power supply",
    4: "I2C bus",
    5: "over-current",
    6: "memory checksum",
    7: "memory reset to defaults",
    8: "buffer overflow",
    9: "warm-up took too long",
    10: "cooler driver",
    11: "controller bus",
    12: "diode temperature limit",
    13: "set power not reached",
    14: "photodiode",
    15: "fatal error",
    16: "start-up",
    17: "watchdog reset",
    18: "field calibration",
    20: "over-power",
}
CONTROLLER_BIT = 31  # set in a healthy controller's fault word


def decode_faults(fault_word: int, status_word: int) -> tuple[str, ...]:
    """Return the names of the bits set in `fault_word`, or `status_word` in hex if only it reports a fault."""
    names = tuple(FAULT_NAMES.get(bit, f"fault bit {bit}") for bit in range(CONTROLLER_BIT) if fault_word >> bit & 1)
    if not names and status_word & (StatusBit.FAULT | StatusBit.HARDWARE_FAULT):
        return (f"status {status_word:08X}",)
    return names
