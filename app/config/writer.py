"""Write settings to a config file, keeping its comments, encoding and line endings, and a backup."""

import json
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from app.atomic import write_atomically
from app.config.round_trip import YamlMapping, format_archive, is_same_data, update_yaml_text
from app.config.schema import MAX_CONFIG_BYTES, Config, read_yaml, validate_settings
from app.config.yaml_parser import YAML_ERRORS, parse_yaml
from app.errors import LabError
from drivers.formats.text import decode_text

NEW_FILE_HEADER = "# FiberPilot's settings. docs/configuration.md lists all the keys.\n"


def _split_dotted_key(key: str) -> list[str | float]:
    """Split `key` at its dots. A wavelength becomes a float, and may itself contain a dot."""
    return [float(part) if part[0].isdigit() else part for part in re.findall(r"\d+(?:\.\d+)?|[^.]+", key)]


def _find_existing_key(part: str | float, section: YamlMapping) -> Any:
    """Return the key of `section` that equals `part`, or else `part`. JSON stores a wavelength as a string."""
    return next((name for name in section if _split_dotted_key(str(name)) == [part]), part)


def to_plain_data(value: Any) -> Any:
    """Return a deep copy of `value` in the types that YAML parses to, with no shared objects."""
    if isinstance(value, Mapping):
        return {key: to_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain_data(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def set_dotted_keys(tree: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a deep copy of `tree` with `values` set. Their keys are dotted, such as `bench.lag_frames`."""
    copy: YamlMapping = to_plain_data(tree)
    for key, value in values.items():
        *parts, last = _split_dotted_key(key)
        section = copy
        for part in parts:
            name = _find_existing_key(part, section)
            if section.get(name) is None:
                section[name] = {}
            section = section[name]
            if not isinstance(section, dict):
                raise LabError(f"Cannot set {key}, as {name} is {section!r} and not a section.")
        section[_find_existing_key(last, section)] = to_plain_data(value)
    return copy


def with_config_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a validated copy of `config` with the dotted keys in `values` set."""
    return validate_settings(Config, set_dotted_keys(config.model_dump(), values))


def write_config_values(path: Path, values: Mapping[str, Any]) -> None:
    """Set the dotted keys in `values` in the file `path`, and keep its previous content as NAME.bak.

    Raises LabError, and changes nothing, if the result is invalid or cannot be written.
    """
    old = read_yaml(path)
    config = validate_settings(Config, old, f"In {path}: ")
    new = set_dotted_keys({"bench": {"driver": config.bench.driver}} | old, values)
    validate_settings(Config, new)
    assignments = "; ".join(f"{key}: {value}" for key, value in values.items())
    _rewrite_file(path, old, new, f"Set these yourself: {assignments}")


def write_bench_section(path: Path, bench: Mapping[str, Any]) -> None:
    """Replace the `bench` section of the file `path`, creating the file if needed. Other sections are not validated.

    If the driver changes, the old section is kept as a comment. JSON has no comments, so there it is appended to
    NAME.earlier.
    """
    section = to_plain_data(bench)
    validate_settings(Config, {"bench": section})
    old = _read_sections(path)
    _rewrite_file(path, old, old | {"bench": section}, "Change the bench section in an editor.")


def _read_sections(path: Path) -> YamlMapping:
    """Return the top-level mapping of the file `path`, which is empty if the file is missing or empty."""
    if not path.exists():
        return {}
    try:
        tree = read_yaml(path)
    except LabError:
        with suppress(OSError, *YAML_ERRORS):
            if path.stat().st_size <= MAX_CONFIG_BYTES and parse_yaml(decode_text(path.read_bytes()).text) is None:
                return {}
        raise
    if not isinstance(tree, dict):
        raise LabError(f"{path} is unchanged, as it is not a config: it must hold 'key: value' lines.")
    return tree


def _rewrite_file(path: Path, old: YamlMapping, new: YamlMapping, remedy: str) -> None:
    """Change the file `path` from `old` to `new`. `remedy` ends the error message if the edit fails to verify."""
    if is_same_data(old, new):
        return
    exists, old_bench = path.exists(), old.get("bench")
    original = path.read_bytes() if exists else NEW_FILE_HEADER.encode()
    original_text, encoding = decode_text(original)
    newline = match[0] if (match := re.search(r"\r\n?|\n", original_text)) else "\n"
    keeps_driver = not old_bench or (isinstance(old_bench, dict) and old_bench.get("driver") == new["bench"]["driver"])
    files = {path.with_name(f"{path.name}.bak"): original} if exists else {}
    try:
        if _is_json_object(original_text):
            text = json.dumps(new, indent=2, ensure_ascii=False) + "\n"
            new = json.loads(text)  # wavelength keys are now strings
            if not keeps_driver:
                archive_path = path.with_name(f"{path.name}.earlier")
                archived = decode_text(archive_path.read_bytes()).text if archive_path.exists() else ""
                files[archive_path] = (archived + format_archive({"bench": old_bench}, archived)).encode()
        else:
            text = update_yaml_text(re.sub(r"\r\n?", "\n", original_text), old, new, archive_bench=not keeps_driver)
        is_verified = is_same_data(parse_yaml(text := text.replace("\n", newline)), new)
    except (*YAML_ERRORS, KeyError):
        is_verified = False
    if not is_verified:
        raise LabError(f"{path} is unchanged, as its anchors, merged keys or layout prevent the edit. {remedy}")
    try:
        byte_order_mark = original.removesuffix(original_text.encode(encoding))
        data = byte_order_mark + text.encode(encoding)
    except UnicodeEncodeError:
        data = b""
    if decode_text(data).text != text:
        raise LabError(f"{path} is unchanged, as its encoding {encoding} cannot hold the new text. Save it as UTF-8.")
    if len(data) > MAX_CONFIG_BYTES:
        raise LabError(f"{path} is unchanged, as it would exceed {MAX_CONFIG_BYTES:,} bytes. Delete some comments.")
    for target, content in (files | {path.resolve(): data}).items():
        with write_atomically(target) as stream:
            stream.write(content)
            if exists:
                shutil.copymode(path, stream.name)


def _is_json_object(text: str) -> bool:
    with suppress(ValueError):
        return isinstance(json.loads(text), dict)
    return False
