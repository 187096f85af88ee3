"""The command line. `main` is the entry point of the `fiberpilot` script."""

from app.cli.application import main

__all__ = ["main"]
