"""The emulated fiber and its optics."""
