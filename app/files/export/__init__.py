"""Writing files for other programs."""
