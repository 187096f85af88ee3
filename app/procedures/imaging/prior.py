"""Learn a sample prior and the noise level from several acquisitions, without ground truth."""

from dataclasses import replace

import numpy as np
import torch

from app.config.schema import Config
from app.errors import LabError
from app.files.export.checkpoint import PriorMetadata
from app.files.formats.hdf5 import Arrays
from app.files.formats.patterns import BinnedPatterns
from app.procedures import checkpoints
from app.procedures.events import Monitor
from app.procedures.imaging.options import PriorTrainingOptions
from app.procedures.imaging.reconstruction import OUT_OF_MEMORY_ADVICE, validate_readings
from app.procedures.imaging.weights import export_weights
from drivers.types import Real
from models.inverse.imaging import split_held_out
from models.inverse.sample_prior import SamplePrior
from models.inverse.sensing_problem import SensingProblem

MAX_SCORED_SAMPLES = 8
SampleReadings = tuple[BinnedPatterns, Real]  # M patterns, and the (N, M) signals of N samples


@checkpoints.wrap_out_of_memory_errors(OUT_OF_MEMORY_ADVICE)
def learn_prior(
    acquisitions: list[SampleReadings], settings: PriorTrainingOptions, config: Config, emulated: bool, monitor: Monitor
) -> tuple[PriorMetadata, Arrays]:
    """Train a prior on `acquisitions`, and return its metadata and weights.

    Each item holds M patterns and the (N, M) signals of N samples. A tenth of the patterns is held out for the score.
    Raises LabError for fewer than two samples, or if their grids or units differ.
    """
    if (sample_count := sum(len(signals) for _, signals in acquisitions)) < 2:
        raise LabError(f"A prior needs at least 2 samples, got {sample_count}. Measure two or more with one detector.")
    if len(grids := {patterns.grid for patterns, _ in acquisitions}) > 1:
        raise LabError("The acquisitions differ in frame shape or crop. Use acquisitions that share both.")
    device, problems, tests = checkpoints.select_compute(config).device, list[SensingProblem](), []
    for values, readings in _merge_by_patterns(acquisitions):
        validate_readings(values, readings)
        patterns, signals = torch.from_numpy(values).to(device), torch.from_numpy(readings).to(device)
        held_out, training = split_held_out(torch.arange(len(patterns), device=device))
        reference = problems[0] if problems else None
        problem = SensingProblem.from_readings(patterns[training], signals[:, training], reference)
        problems.append(problem)
        if problem.signal.std(1).log10().abs().max() > 3:
            raise LabError("These samples' signals differ over a thousandfold. Convert them to one unit.")
        test_patterns = patterns[held_out]
        for y, mean, measured in zip(problem.signal, problem.mean_signal, signals[:, held_out], strict=True):
            tests.append((replace(problem, signal=y, mean_signal=mean), test_patterns, measured))

    def compute_residual(prior: SamplePrior) -> float:
        squared_errors = signals.new_zeros(2)
        for problem, test_patterns, measured in tests[:: -(-len(tests) // MAX_SCORED_SAMPLES)]:
            estimate = prior.estimate_sample(problem, True, monitor.create_progress_callback("Scoring the prior"))
            predicted = problem.predict_signal(test_patterns, estimate.mean)
            errors = torch.stack([predicted - measured, problem.mean_signal - measured])
            squared_errors += errors.square().sum(1) / measured.var()
        return float((squared_errors[0] / squared_errors[1]).sqrt())

    initial_residual = compute_residual(prior := SamplePrior().to(device))
    prior.fit(problems, settings.steps, settings.gradient, monitor.create_progress_callback("Learning the prior"))
    metadata = PriorMetadata(
        emulated=emulated,
        frame_shape=grids.pop().frame_shape,
        samples=sample_count,
        gradient=settings.gradient,
        noise=(noise := float(prior.log_noise.detach().exp())),
        noise_in_signal=noise * problems[0].signal_unit,
        held_out_residual=compute_residual(prior),
        residual_before=initial_residual,
    )
    return metadata, export_weights(prior)


def _merge_by_patterns(acquisitions: list[SampleReadings]) -> list[tuple[Real, Real]]:
    """Stack the signals of samples that were measured with identical patterns, so that they share each solve."""
    groups: list[tuple[Real, list[Real]]] = []
    for patterns, signals in acquisitions:
        if matches := [group_signals for values, group_signals in groups if np.array_equal(values, patterns.values)]:
            matches[0].append(signals)
        else:
            groups.append((patterns.values, [signals]))
    return [(values, np.concatenate(group_signals)) for values, group_signals in groups]
