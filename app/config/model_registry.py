"""The fiber Models that a user can select, with their capabilities. Each is imported lazily, as it needs torch."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from models.fiber.base import GridModel


@dataclass(frozen=True)
class TrainingDefaults:
    """Iteration counts and the frame limit for a Model. The comments give the paper's symbols."""

    model_steps: int = 10  # K1
    actor_steps: int = 5  # K2
    rounds: int = 3  # I
    max_frames_per_input: float = 8


@dataclass(frozen=True)
class FitSize:
    """The dimensions of a fit, from which its cost is estimated."""

    steps: int
    inputs: int
    frames: int
    pixels: int  # of the Model's grid
    modes: int
    is_matrix_free: bool


@dataclass(frozen=True)
class ModelSpec:
    """A Model's display name, implementation and capabilities. Callers test these, and never the Model's key."""

    name: str
    import_path: str  # module:Class
    use_case: str
    defaults: TrainingDefaults = TrainingDefaults()
    has_own_actor: bool = False  # it has no transmission matrix, and learns mostly during control rounds
    supports_amplitude: bool = False  # it accepts amplitude masks as well as phase masks
    supports_tracking: bool = False  # it is a field VAE, whose deformation a tracker can follow
    supports_warm_start: bool = False  # a fit can continue from an earlier one
    has_output_basis: bool = False  # its size grows with the fiber's modes, and not with the pixels
    # The multiplications in one fit. The factors were measured on emulated fibers of 240 to 900 modes.
    count_operations: Callable[[FitSize], float] = lambda fit: 1000 * fit.frames * fit.inputs * fit.pixels

    def load_class(self) -> "type[GridModel]":
        """Import and return the Model's class. Raises LabError if the Model is not registered."""
        from app.errors import LabError

        if not self.import_path:
            raise LabError(f"This FiberPilot has no {self.name}. Refit the run with one of: {', '.join(MODELS)}.")
        model_class: type[GridModel] = pkgutil.resolve_name(self.import_path)
        if not (self.has_own_actor or hasattr(model_class, "get_transmission")):
            raise TypeError(f"{self.import_path} has no get_transmission(), so its ModelSpec must set has_own_actor.")
        return model_class


class _ModelRegistry(dict[str, ModelSpec]):
    def __missing__(self, key: str) -> ModelSpec:
        """Return a placeholder, so that a run of a Model that another installation added can still be read."""
        return ModelSpec(f"Model {key!r}", "", "", has_own_actor=True)


# A key is what `--model` takes and what runs store, so it can never change.
MODELS = _ModelRegistry(
    field=ModelSpec(
        "field VAE",
        "models.fiber.transmission.adaptive_vae:AdaptiveVAE",
        "for the fewest frames",
        TrainingDefaults(model_steps=12),
        supports_tracking=True,
        supports_warm_start=True,
        has_output_basis=True,
        count_operations=lambda fit: (
            (40 + fit.steps)
            * fit.frames
            * fit.modes
            * (25_000 if fit.is_matrix_free else 13_000 + 15 * min(fit.frames, fit.inputs))
        ),
    ),
    dense=ModelSpec(
        "dense VAE",
        "models.fiber.dense:DenseVAE",
        "for the paper's networks",
        TrainingDefaults(400, 200, 25, 25),
        has_own_actor=True,
        supports_amplitude=True,
        count_operations=lambda fit: 2200 * fit.steps * (fit.inputs + fit.pixels) * fit.pixels,
    ),
    ggs=ModelSpec("GGS 2-1", "models.fiber.transmission.ggs:GGS", "for a baseline that fits each pixel alone"),
)
AMPLITUDE_MODEL_OPTIONS = " or ".join(f"--model {key}" for key, spec in MODELS.items() if spec.supports_amplitude)
MODEL_SELECTION_ADVICE = f"Choose {'; '.join(f'{spec.name} {spec.use_case}' for spec in MODELS.values())}."


def validate_model_name(key: str) -> str:
    """Return `key`. Raises ValueError if it is not in `MODELS`."""
    if key not in MODELS:
        raise ValueError(f"Unknown model {key!r}. Choose one of: {', '.join(MODELS)}")
    return key
