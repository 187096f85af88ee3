"""Learn a dictionary from unlabeled images, and cluster their codes."""

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch.nn.functional import adaptive_avg_pool2d, normalize

from app.config.schema import Config
from app.errors import LabError
from app.files.target_sources.target import TargetSet
from app.procedures import checkpoints
from app.procedures.events import Monitor
from app.procedures.imaging.options import DictionaryOptions
from app.procedures.imaging.results import DictionaryResult
from models.inverse import dictionary

DEFAULT_WEIGHTS = {"sparse": 0.15, "group": 0.45, "dense-sparse": 0.15}  # λ for images of unit norm; empirical
DENSE_ATOM_COUNT, LEARNING_RATE, BATCH_SIZE = 4, 0.01, 128


@checkpoints.wrap_out_of_memory_errors("Use fewer images, or set compute.device to cpu.")
def learn_codes(images: TargetSet, settings: DictionaryOptions, config: Config, monitor: Monitor) -> DictionaryResult:
    """Train an autoencoder on `images`, and cluster the magnitudes of its codes by k-means.

    Each image is downsampled to `settings.side` pixels per side, mean-subtracted and scaled to unit norm. Raises
    LabError if there are too few distinct images or codes for `settings.groups` clusters.
    """
    downsampled = []
    for target in images.targets:
        monitor.raise_if_stopped()
        downsampled.append(adaptive_avg_pool2d(torch.from_numpy(target.image)[None], settings.side).flatten())
    pixels = torch.stack(downsampled).to(checkpoints.select_compute(config).device)
    if (distinct_count := len(pixels.unique(dim=0))) < 2 * settings.groups:
        raise LabError(f"{settings.groups} groups need {2 * settings.groups} different images, got {distinct_count}.")
    y, dense_count = normalize(pixels - pixels.mean(0)), DENSE_ATOM_COUNT if settings.network == "dense-sparse" else 0
    atoms = dictionary.initialize_grouped_atoms(y, settings.groups, settings.size, settings.seed)
    if dense_count:
        atoms = torch.cat([torch.linalg.eigh(y.T @ y).eigenvectors[:, -dense_count:], atoms], 1)
    weight = settings.weight or DEFAULT_WEIGHTS[settings.network]
    group = settings.size if settings.network == "group" else 1
    coding = dictionary.Coding(weight, 15, group, dense_count, momentum=not settings.ista)
    network = dictionary.Autoencoder(atoms, coding)
    progress = monitor.create_progress_callback("Learning the dictionary")
    network.fit(y, settings.steps, LEARNING_RATE, BATCH_SIZE, settings.seed, progress)
    with torch.no_grad():
        codes = network.encode(y)
        error, atoms = float((network.decode(codes) - y).norm() / y.norm()), network.atoms.T
    activations = normalize(codes[:, dense_count:].abs(), 1).cpu().numpy()
    if len(np.unique(activations, axis=0)) < settings.groups:
        raise LabError(f"weight={weight:g} sets almost all codes to zero. Use a smaller weight.")
    return DictionaryResult(
        emulated=False,
        codes=codes.cpu().numpy(),
        atoms=atoms.unflatten(1, (settings.side, -1)).cpu().numpy(),
        clusters=KMeans(settings.groups, n_init=10, random_state=settings.seed).fit_predict(activations),
        network=settings.network,
        pictures=len(y),
        active_share=float((codes != 0).float().mean()),
        error=error,
        file=None,
        warnings=images.skipped,
    )
