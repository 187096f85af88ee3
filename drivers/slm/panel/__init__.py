"""An SLM panel's geometry, calibration and rendering."""
