"""The configuration: its schema, and reading and writing its file."""

from app.config.schema import Config

__all__ = ["Config"]
