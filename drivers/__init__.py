"""Drivers for optical benches and their devices, and the emulator. This package contains no learning code."""
