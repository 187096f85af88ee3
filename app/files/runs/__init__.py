"""Run directories: their metadata, frames, logs and migrations."""
