"""Resume an interrupted control step, reusing its masks and frames."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

from app.config.schema import Config
from app.files.formats.hdf5 import read_arrays
from app.files.runs.manifest import ControlStep, SolveStep, Step
from app.files.runs.store import Run
from app.files.target_sources.target import Target
from app.procedures import checkpoints
from app.procedures.events import Monitor
from models.core.compute import ProgressCallback
from models.fiber.base import GridModel, StoredActor


def compute_digest(targets: list[Target], config: Config, monitor: Monitor) -> str:
    """Return a hash of the `targets` and settings that, together with the run's Model, determine the masks."""
    settings = config.model_dump_json(include={"control", "model", "actor"}, exclude={"control": {"rounds", "goal"}})
    digest = hashlib.sha256(settings.encode())
    for target in targets:
        monitor.raise_if_stopped()
        stack, layout = target.image_stack, target.layout
        # The default region is omitted, so that a step of a version without regions has the same digest.
        fields = {name: value for name, value in vars(layout).items() if (name, value) != ("region", 1)}
        description = f"{target.shape} {stack.image_type} {stack.get_bounding_radius(layout.invert)} {fields}"
        digest.update(description.encode())
        digest.update(stack.get_raw_image(target.index).data)
    return digest.hexdigest()


def find_interrupted_steps(run: Run, digest: str) -> list[ControlStep]:
    """Return the interrupted steps whose frames a new step with `digest` can reuse. Any later step invalidates them."""
    for step in reversed(run.manifest.steps):
        if isinstance(step, SolveStep):  # except a solve step, which changes neither the bench nor the Model
            continue
        if not isinstance(step, ControlStep) or step.unfinished != digest:
            break
        if step.resumes or run.list_target_headers(step):
            return run.list_resumed_chain(step)
    return []


class ResumableActor:
    """Wraps an Actor: stores each round's masks before they are displayed, and reuses those of the resumed steps."""

    def __init__(self, actor: StoredActor, run: Run, step: ControlStep) -> None:
        self._actor, self._run, self._step, self._round = actor, run, step, 0
        self._resumed_masks: Tensor | None = None

    def fit(self, model: GridModel, targets: Tensor, steps: int, progress: ProgressCallback) -> None:
        """Begin the next round, and train the Actor unless a resumed step has this round's masks."""
        self._round += 1
        self._resumed_masks = self._load_resumed_masks(model)
        if self._resumed_masks is None:
            self._actor.fit(model, targets, steps, progress)

    def compute_inputs(self, model: GridModel, targets: Tensor, progress: ProgressCallback) -> Tensor:
        """Return this round's (T, h, w) masks, after storing them and the Actor's weights."""
        if (masks := self._resumed_masks) is None:
            masks = self._actor.compute_inputs(model, targets, progress)
        checkpoints.save_weights(self._run, self._step, self._weights_name, self._actor.state_dict())
        name = _get_masks_path(self._run, self._step, self._round).stem
        self._run.write_arrays(self._step, name, {"masks": masks.cpu().numpy()})
        return masks

    @property
    def _weights_name(self) -> str:
        return f"actor-{self._round:03}"

    def _load_resumed_masks(self, model: GridModel) -> Tensor | None:
        """Return this round's masks from the latest resumed step that has them, and restore the Actor's weights."""
        run, device = self._run, model.compute.device
        for step in map(run.get_step, reversed(self._step.resumes)):
            if (path := _get_masks_path(run, step, self._round)).exists():
                with run.skip_if_corrupt(path, "its masks were found again"):
                    masks = torch.from_numpy(read_arrays(path, "masks")["masks"]).to(device)
                    weights_path = run.get_path(step, f"{self._weights_name}.safetensors")
                    with run.skip_if_corrupt(weights_path, "the Actor's weights were not restored"):
                        self._actor.load_state_dict(checkpoints.load_weights(run, step, self._weights_name, device))
                    return masks
        return None


def _get_masks_path(run: Run, step: Step, round: int) -> Path:
    return run.get_path(step, f"planned-{round:03}.h5")
