"""Models that learn a transmission matrix from intensities."""
