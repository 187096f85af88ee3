"""The `check` command, which measures a bench's exposure, timing, phase response, speckle and drift."""
