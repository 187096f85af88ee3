"""The steps of an experiment. Procedures import no Qt, can be cancelled, and report through typed events."""
