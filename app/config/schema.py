"""The schema of `lab_config.yaml`, its loader, and the messages for invalid settings.

docs/configuration.md describes every key.
"""

import difflib
import reprlib
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import AfterValidator, Field, ValidationError
from pydantic_core import ErrorDetails

from app.config.error_messages import describe_yaml_error, find_ambiguous_yaml, suggest_value_fix
from app.config.model_registry import MODELS, TrainingDefaults, validate_model_name
from app.config.yaml_parser import YAML_ERRORS, parse_yaml
from app.errors import LabError
from drivers.bench.devices import DevicesSettings
from drivers.bench.function_bench import FunctionSettings
from drivers.emulator.settings import EmulatorSettings
from drivers.formats.text import decode_text
from drivers.types import Settings

DEFAULT_CONFIG_PATH = Path("lab_config.yaml")
MAX_CONFIG_BYTES = 100_000
# Sections whose keys depend on their driver.
DRIVER_SECTIONS = (("bench",), ("bench", "devices", "slm"), ("bench", "devices", "camera"))
SettingsT = TypeVar("SettingsT", bound=Settings)


ModelName = Annotated[str, AfterValidator(validate_model_name)]
AnyBenchSettings = EmulatorSettings | FunctionSettings | DevicesSettings


class ModelSettings(Settings):
    """The `model` section: the forward model of the fiber."""

    kind: ModelName | None = None
    steps: int | None = Field(default=None, ge=1, le=100_000)
    beta: float = Field(default=1, gt=0, le=1e6)
    latent: int = Field(default=100, ge=1, le=10_000)
    shapes: int = Field(default=12, ge=4, le=64)


class ActorSettings(Settings):
    """The `actor` section: the optimizer that computes masks from the Model."""

    steps: int | None = Field(default=None, ge=0, le=100_000)
    unrolled_steps: int = Field(default=28, ge=2, le=1000)


class CalibrationSettings(Settings):
    """The `calibration` section: the stopping criteria, and the seed of the random masks."""

    goal: float | None = Field(default=None, ge=0.85, le=1)
    most_frames_per_input: float | None = Field(default=None, gt=0, le=100)
    seed: int = Field(default=0, ge=0, lt=2**32)


class ControlSettings(Settings):
    """The `control` section: projecting targets."""

    rounds: int | None = Field(default=None, ge=1, le=1000)
    goal: float | None = Field(default=None, gt=0, le=1)
    light_weight: float = Field(default=0.003, ge=0, le=1)
    placement: Literal["core", "frame"] = "core"


class HoldSettings(Settings):
    """The `hold` section: stabilizing an image while the fiber moves."""

    alarm: float | None = Field(default=None, gt=0, lt=1)
    rate_hz: float = Field(default=10, ge=0.01, le=10_000)
    recover: bool = True


class RetinaSettings(Settings):
    """The `retina` section: learning reduced stimuli."""

    preset: Literal["quick", "paper"] = "quick"
    bottleneck: Literal[1, 4, 9, 16, 25, 36] = 9
    rounds: int = Field(default=3, ge=1, le=20)
    goal: float | None = Field(default=None, gt=0, le=1)
    minutes: float = Field(default=20, ge=0.2, le=240)
    seed: int = Field(default=0, ge=0, lt=2**32)
    latent: int = Field(default=15, ge=1, le=200)
    model_steps: int = Field(default=100, ge=1, le=100_000)
    actor_steps: int = Field(default=100, ge=0, le=100_000)
    cold_start: bool = True


class ComputeSettings(Settings):
    """The `compute` section: the torch device and floating-point precision."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"


class Config(Settings):
    """All settings, with one field for each section of `lab_config.yaml`.

    A section may be given as a dict, as in `Config(bench={"driver": "emulator", "preset": "paper"})`. An omitted
    section or key takes its default. docs/configuration.md describes every key.
    """

    bench: AnyBenchSettings = Field(default=EmulatorSettings(), discriminator="driver")
    calibration: CalibrationSettings = CalibrationSettings()
    control: ControlSettings = ControlSettings()
    hold: HoldSettings = HoldSettings()
    model: ModelSettings = ModelSettings()
    actor: ActorSettings = ActorSettings()
    retina: RetinaSettings = RetinaSettings()
    compute: ComputeSettings = ComputeSettings()


def load_config(path: Path) -> Config:
    """Read and validate the config file `path`. Raises LabError if it is missing or invalid."""
    return validate_settings(Config, read_yaml(path), f"In {path}: ")


def read_yaml(path: Path, *, strict: bool = True) -> Any:
    """Return the file `path` as plain data. Raises LabError if it is missing, empty, too large or invalid YAML.

    If `strict`, also reject valid YAML that probably parses to an unintended value, such as a Windows path in double
    quotes.
    """
    if not path.is_file():
        raise LabError(f"There is no config file {path}.")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise LabError(f"{path} is too large for a config: the limit is {MAX_CONFIG_BYTES:,} bytes.")
    text = decode_text(path.read_bytes()).text
    try:
        if strict and (cause := find_ambiguous_yaml(text)):
            raise LabError(f"In {path}: {cause}.")
        data = parse_yaml(text)
    except YAML_ERRORS as error:
        raise LabError(f"{path} is not valid YAML: {describe_yaml_error(error, text)}.") from error
    if data is None:
        raise LabError(f"{path} is empty. It should name a bench, if only as 'bench: {{driver: emulator}}'.")
    return data


def validate_settings(settings_type: type[SettingsT], data: Any, message_prefix: str = "") -> SettingsT:
    """Return `data` as `settings_type`. Raises LabError with `message_prefix` and the first five errors."""
    try:
        return settings_type.model_validate(data)
    except ValidationError as error:
        errors = sorted(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        messages = [_describe_validation_error(settings_type, details) for details in errors[:5]]
        raise LabError(message_prefix + " ".join(messages)) from None


def override_settings(settings: SettingsT, **values: Any) -> SettingsT:
    """Return a validated copy of `settings`, updated with those `values` that are not None."""
    return validate_settings(type(settings), settings.model_dump() | {k: v for k, v in values.items() if v is not None})


def build_settings(settings_type: type[SettingsT], **values: Any) -> SettingsT:
    """Return the defaults of `settings_type` with those `values` that are not None. Strings are lowercased."""
    lowercased = {key: value.lower() if isinstance(value, str) else value for key, value in values.items()}
    return override_settings(settings_type(), **lowercased)


def resolve_training_defaults(config: Config, model_name: ModelName) -> TrainingDefaults:
    """Return the defaults of the Model `model_name`, overridden by the values that `config` sets."""
    configured = config.model.steps, config.actor.steps, config.control.rounds, config.calibration.most_frames_per_input
    pairs = zip(configured, astuple(MODELS[model_name].defaults), strict=True)
    values: list[Any] = [default if value is None else value for value, default in pairs]
    return TrainingDefaults(*values)


def iter_key_paths(settings_type: type[Settings], prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Yield the path of every key of `settings_type`, each starting with `prefix`.

    As in pydantic's error locations, the path of a key in one of `DRIVER_SECTIONS` includes the driver's name.
    """
    for name, field in settings_type.model_fields.items():
        yield (*prefix, name)
        for option in get_args(field.annotation) or [field.annotation]:
            if isinstance(option, type) and issubclass(option, Settings):
                driver = get_args(option.model_fields["driver"].annotation) if field.discriminator else ()
                yield from iter_key_paths(option, (*prefix, name, *driver))


def _format_key_path(path: tuple[str, ...]) -> str:
    """Return `path` as the dotted key that the user writes, without driver names."""
    return ".".join(key for index, key in enumerate(path) if path[:index] not in DRIVER_SECTIONS)


def _list_drivers(section: tuple[str, ...]) -> list[str]:
    depth = len(section)
    return sorted({key[depth] for key in iter_key_paths(Config) if key[:depth] == section and key != section})


def _find_closest_name(name: str, options: list[str]) -> str:
    return difflib.get_close_matches(name.lower(), options, 1, 0)[0]


def _describe_unknown_key(settings_type: type[Settings], path: tuple[str, ...]) -> str:
    """Return a message that names the driver or section that has the key `path`, or else the most similar key."""
    name, keys = _format_key_path(path), list(iter_key_paths(settings_type))
    sections = [prefix for prefix in DRIVER_SECTIONS if path[: len(prefix)] == prefix and len(path) > len(prefix) + 1]
    for section in reversed(sections):
        driver, subpath = path[len(section)], path[len(section) + 1 :]
        matching_drivers = [other for other in _list_drivers(section) if (*section, other, *subpath) in keys]
        keys = [key for key in keys if key[: len(section)] != section or key[: len(section) + 1] == (*section, driver)]
        if matching_drivers and not any(key[-1] == path[-1] for key in keys):
            owner = f"{_format_key_path(section)}.driver: {matching_drivers[-1]}"
            return f"Unknown key {name} for driver {driver}. It belongs to {owner}."
    siblings = [key[-1] for key in keys if key[:-1] == path[:-1]] or [key[-1] for key in keys]
    suggestions = [key for key in keys if key[-1] == path[-1]] or [(*path[:-1], _find_closest_name(path[-1], siblings))]
    return f"Unknown key {name}. Did you mean {' or '.join(dict.fromkeys(map(_format_key_path, suggestions)))}?"


def _describe_validation_error(settings_type: type[Settings], details: ErrorDetails) -> str:
    """Return a message for one pydantic error, with the dotted key, its value and a remedy."""
    path = tuple(map(str, details["loc"]))
    name, value = _format_key_path(path) or "the file", details["input"]
    match details["type"]:
        case "invalid_key" if isinstance(value, int):
            return f"Unknown key {name}. If it comes from a decimal comma, write a point."
        case "extra_forbidden" if "\xa0" in name:
            return f"The key {name.strip()} has a non-breaking space, perhaps from a web page. Use plain spaces."
        case "extra_forbidden" | "invalid_key":
            return _describe_unknown_key(settings_type, path)
        case "union_tag_not_found" if isinstance(value, dict):
            if typos := difflib.get_close_matches("driver", [str(key) for key in value], 1):
                return f"Unknown key {name}.{typos[0]}. Did you mean {name}.driver?"
            return f"{name}.driver is missing. Set it to one of: {', '.join(_list_drivers(path))}."
        case "union_tag_invalid":
            drivers = ", ".join(_list_drivers(path))
            return f"Unknown {name}.driver {reprlib.repr(value['driver'])}. Set it to one of: {drivers}."
        case "missing":
            return f"{name} is missing."
        case "model_type" | "model_attributes_type":
            return f"{name} must hold 'key: value' lines, but is {reprlib.repr(value)}."
        case "value_error":
            return f"{name}: {details['msg'].removeprefix('Value error, ')}."
    cause = suggest_value_fix(details["type"], value) or details["msg"][0].lower() + details["msg"][1:]
    return f"{name} is {reprlib.repr(value)}: {cause}."
