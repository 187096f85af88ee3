"""The active config of a Lab, and its synchronisation with the config file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from app.config import writer
from app.config.schema import DEFAULT_CONFIG_PATH, Config, load_config, read_yaml
from app.errors import LabError
from app.services.paths import PathName, expand_path

BenchSection = dict[str, Any]  # The `bench` section as plain data, with only the keys that the user has set.


class ConfigStore:
    """Holds the active config, and tracks whether its `bench` section differs from the file's.

    Attributes:
        config: The active config.
        bench_section: The active `bench` section.
        path: The absolute path of the config file, which may not exist yet.
        load_error: Why the file could not be loaded, or None. While it is set, `config` is a placeholder.
    """

    def __init__(self, source: PathName | Config | None = None, *, allow_invalid: bool = False) -> None:
        """Load `source`, which defaults to `lab_config.yaml` if that exists, and otherwise to the built-in emulator.

        With `allow_invalid`, a file that exists but does not load sets `load_error` instead of raising LabError.
        """
        if source is None:
            source = DEFAULT_CONFIG_PATH if DEFAULT_CONFIG_PATH.exists() else Config()
        path = DEFAULT_CONFIG_PATH if isinstance(source, Config) else expand_path(source)
        self.path = path.resolve()
        self.load_error: str | None = None
        try:
            self.config = source if isinstance(source, Config) else load_config(path)
        except (LabError, OSError) as error:
            if not (allow_invalid and path.is_file()):
                raise
            self.config, self.load_error = Config(), str(error)
        self._has_file = not (isinstance(source, Config) or self.load_error)
        bench = self.config.bench
        explicit_keys = {"driver": bench.driver} | writer.to_plain_data(bench.model_dump(exclude_unset=True))
        self.bench_section = self._saved_section = self._read_bench_section() if self._has_file else explicit_keys

    @property
    def is_emulated(self) -> bool:
        return self.config.bench.driver == "emulator"

    @property
    def has_unsaved_changes(self) -> bool:
        return self.bench_section != self._saved_section

    def require_loaded(self) -> None:
        """Raise LabError if the config file failed to load, so that the placeholder is never used or saved."""
        if self.load_error:
            raise LabError(f"There is no bench until {self.path.name} loads. Correct it, then press Reload in Set up.")

    def save_bench_section(self) -> Path:
        """Write the active `bench` section to the config file, creating the file if necessary.

        Returns:
            The path of the config file.

        Raises:
            LabError: Another program has changed the file's `bench` section, or the file cannot be written.
        """
        self.require_loaded()
        self._require_unmodified_file()
        writer.write_bench_section(self.path, self.bench_section)
        self.mark_saved()
        return self.path

    def mark_saved(self) -> None:
        """Record that the file is valid and contains the active `bench` section."""
        self._saved_section, self._has_file, self.load_error = self.bench_section, True, None

    def read_file(self) -> tuple[Config, BenchSection]:
        """Return the file's config and `bench` section without activating them. A failure updates a `load_error`."""
        try:
            return load_config(self.path), self._read_bench_section()
        except (LabError, OSError) as error:
            if self.load_error:
                self.load_error = str(error)
            raise

    def merge_values(self, values: Mapping[str, Any]) -> tuple[Config, BenchSection]:
        """Return the config and `bench` section with the dotted keys in `values` set, without activating them.

        The values are also written to the config file, unless it describes a different bench than the active one.
        """
        config = writer.with_config_values(self.config, values)
        bench_section = writer.set_dotted_keys({"bench": self.bench_section}, values)["bench"]
        if self._has_file and not self.has_unsaved_changes:
            self._require_unmodified_file()
            writer.write_config_values(self.path, values)
            self._saved_section = bench_section = self._read_bench_section()
        return config, bench_section

    def _require_unmodified_file(self) -> None:
        if self.path.exists() and self._read_bench_section() not in (self._saved_section, self.bench_section):
            raise LabError(f"`bench` in {self.path} was changed by another program, so nothing was saved. Reload it.")

    def _read_bench_section(self) -> BenchSection:
        document = read_yaml(self.path)
        return (isinstance(document, dict) and document.get("bench")) or {"driver": "emulator"}
