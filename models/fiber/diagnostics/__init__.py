"""Statistics of speckle that reveal faults of a bench or a recording."""
