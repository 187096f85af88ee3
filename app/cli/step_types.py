"""The types in the signature of a command. Import them only for type checking, as they are slow to load."""

from app.lab import Lab
from app.procedures.events import Monitor
from app.reporting.text.results import Result

__all__ = ["Lab", "Monitor", "Result"]
