"""Learn reduced stimuli: score the baselines, run rounds of Algorithm 1, and select the best round."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from app.config.schema import Config, RetinaSettings
from app.files.retina.movie_stream import RetinaRecording
from app.files.runs.manifest import RetinaStep
from app.files.runs.retina_reader import INITIAL_GROUP, TRUE_SYSTEM_GROUP
from app.files.runs.retina_results import RetinaResult, RetinaRound
from app.files.runs.store import Run
from app.procedures import checkpoints
from app.procedures.events import Monitor, NetworkName, RoundFinished
from app.procedures.messages import sanitize_text
from app.procedures.retina import dataset, evaluation
from drivers.types import Real
from models.core.compute import ComputeContext, ProgressCallback, scale_progress
from models.core.control_loop import ControlLoop
from models.retina import baselines, metrics
from models.retina.clips import CLIP_BIN_COUNT, HISTORY_FRAME_COUNT, join_clips
from models.retina.layers import NETWORK_PRESETS
from models.retina.subspace import LinearCodes
from models.retina.trainer import ClipTrainer
from models.retina.vae import ClipResponses, RetinaActor, RetinaVAE

MIN_SPIKES_PER_CELL = 500  # in the training clips; fewer cause a warning


@dataset.limit_blas_threads()
@checkpoints.wrap_out_of_memory_errors("Close other programs that use the GPU, or set compute.device to cpu.")
def learn_reduced_stimuli(
    run: Run,
    config: Config,
    recording: RetinaRecording,
    retina: dataset.SpikingSystem | None,
    with_proxy: bool,
    warnings: list[str],
    monitor: Monitor,
) -> RetinaResult:
    """Add a retina step to `run`, and return its result. The result is saved after every round.

    `retina` and `with_proxy` select the system, as in `open_dataset`. `warnings` are appended to the result's.
    """
    compute = checkpoints.select_compute(config)
    step = run.begin_step(RetinaStep, config)
    with dataset.open_dataset(run.directory, recording, retina, with_proxy, config.retina, compute, monitor) as data:
        return _RetinaTraining(run, step, config.retina, recording, data, compute, monitor).run_rounds(warnings)


class _RetinaTraining:
    """The state of one retina step: its Model, Actor, held-out data and finished rounds."""

    def __init__(
        self,
        run: Run,
        step: RetinaStep,
        settings: RetinaSettings,
        recording: RetinaRecording,
        data: dataset.RetinaDataset,
        compute: ComputeContext,
        monitor: Monitor,
    ) -> None:
        self._run, self._step, self._settings, self._monitor = run, step, settings, monitor
        self._recording, self._dataset = recording, data
        progress = monitor.create_progress_callback("Measuring the ceiling")
        preset = NETWORK_PRESETS[settings.preset]
        self._trainer = trainer = ClipTrainer(data.training, preset, compute, [settings.seed, 2], progress)
        self._held_out = evaluation.HeldOutEvaluator(data.held_out, data.retina, trainer, progress)
        rates, spikes = self._held_out.response.rates, self._held_out.spikes
        chance = metrics.estimate_chance_correlation(rates, spikes)
        self._is_stimulus_driven = self._held_out.correlate_rates(rates) >= chance
        self._linear_codes = LinearCodes(trainer, progress)
        self._model = RetinaVAE(trainer, settings.latent, self._linear_codes if settings.cold_start else None)
        self._actor = RetinaActor(self._model, settings.bottleneck)
        self._originals = self._held_out.sample_frames(lambda *_: monitor.raise_if_stopped())
        self._reduced_frames = {INITIAL_GROUP: self._reduce_samples()}
        self._rounds: list[RetinaRound] = []

    def run_rounds(self, warnings: list[str]) -> RetinaResult:
        """Run rounds until the goal or the round limit is reached, and return the result of the best one."""
        settings, trainer, monitor, step = self._settings, self._trainer, self._monitor, self._step
        self._save_held_out()
        description = self._describe_step(self._score_baselines())
        warnings = warnings + self._list_data_warnings()
        progress = self._create_progress("showing the reduced movies")
        system = evaluation.ReducedMovieSystem(self._dataset.retina, self._actor.reducer, trainer, progress)
        model_progress = self._create_progress("fitting the Model", "model")
        actor_progress = self._create_progress("fitting the Actor", "actor")
        schedule = settings.model_steps, settings.actor_steps, model_progress, actor_progress
        loop = ControlLoop[RetinaVAE, ClipResponses](system, self._model, self._actor, lambda *_: {}, *schedule)
        targets = torch.arange(len(trainer.original_indices), device="cpu")
        is_training = ~torch.isin(targets, targets[trainer.validation_indices])

        def is_goal_reached(_: object) -> bool:
            return settings.goal is not None and best.correlation >= settings.goal * description["ceiling"]

        for outcome in loop.run_rounds(targets, is_training, settings.rounds, is_goal_reached):
            # The best round is selected on the validation clips, so that the held-out score is unbiased.
            self._rounds.append(self._score_round(outcome.number, system.score_validation_clips(outcome.inputs)))
            best = max(self._rounds, key=lambda candidate: candidate.validation_correlation or 0.0)
            failures = self._list_failures(best, description["ceiling"], description["baselines"])
            step.result = RetinaResult(
                **best.model_dump(),
                **description,
                converged=not failures,
                share_of_ceiling=best.correlation / description["ceiling"] if description["ceiling"] > 0 else 0,
                rounds=self._rounds,
                warnings=failures + warnings,
            )
            self._run.save()
            monitor.emit(RoundFinished(self._rounds[-1]))
        assert step.result
        step.result.interrupted = False
        self._run.save()
        return step.result

    def _create_progress(self, stage: str, network: NetworkName | None = None) -> ProgressCallback:
        """Return a progress callback whose label prefixes `stage` with the current round."""

        def report_progress(done: float | None = None, loss: Tensor | None = None) -> None:
            name = f"Round {len(self._rounds) + 1} of {self._settings.rounds}: {stage}"
            self._monitor.create_progress_callback(name, network)(done, loss)

        return report_progress

    def _score_baselines(self) -> dict[str, float]:
        trainer, codes = self._trainer, self._linear_codes
        code_size, steps = self._settings.bottleneck, self._settings.actor_steps
        progress = self._monitor.create_progress_callback("Scoring the baselines")
        fit_progress = scale_progress(progress, 0, 0.7)
        transforms = {
            "block averaging": baselines.create_block_average(trainer, code_size),
            "PCA": baselines.create_pca_projection(trainer, code_size, codes),
            "pixel autoencoder": baselines.train_pixel_autoencoder(trainer, code_size, codes, steps, fit_progress),
        }
        return {
            name: self._held_out.score_baseline(transform, scale_progress(progress, start, start + 0.1))
            for (name, transform), start in zip(transforms.items(), (0.7, 0.8, 0.9), strict=True)
        }

    def _describe_step(self, baseline_scores: dict[str, float]) -> dict[str, Any]:
        """Return the fields of the result that are the same in every round."""
        recording, held_out, movie = self._recording, self._held_out, self._recording.held_out
        frame_count = HISTORY_FRAME_COUNT + held_out.spikes[..., 0].size
        start = movie.frame_range.start
        range_text = f"frames {start:,} to {start + frame_count - 1:,} of {movie.name}, counted from 0"
        return {
            "system": "proxy" if self._dataset.proxy_fit else "emulator",
            "recording": recording.name and sanitize_text(recording.name),
            "pictures": recording.image_names and sanitize_text(recording.image_names),
            "preset": self._settings.preset,
            "bottleneck": self._settings.bottleneck,
            "ceiling": held_out.response.compute_correlation(held_out.spikes),
            "ceiling_loss": held_out.response.compute_poisson_loss(held_out.spikes),
            "trial_count": evaluation.SCORING_TRIAL_COUNT,
            "baselines": baseline_scores,
            "proxy": self._dataset.proxy_fit,
            "cells": held_out.clip_store.cell_count,
            "frame_shape": movie.shape,
            "span": recording.value_range,
            "frames": len(self._trainer.original_indices) * CLIP_BIN_COUNT,
            "held_out": range_text if recording.name else "a movie of parts of the pictures that no other shows",
            "held_out_frames": frame_count,
        }

    def _list_data_warnings(self) -> list[str]:
        trainer, held_out = self._trainer, self._held_out
        counts = trainer.statistics.mean_spikes.numpy() * len(trainer.original_indices) * CLIP_BIN_COUNT
        spike_count = counts.sum() / max(np.count_nonzero(counts), 1)
        silent_count = int(np.isnan(held_out.response.compute_correlations(held_out.spikes)).sum())
        remedy = "A longer recording" if self._recording.name else "More minutes of movie"
        warnings = []
        if spike_count < MIN_SPIKES_PER_CELL:
            warnings.append(f"The training set has about {spike_count:.0f} spikes per cell. {remedy} would help.")
        if silent_count:
            warnings.append(f"{silent_count} of the cells never spiked in the held-out movie, and are not scored.")
        return warnings

    def _list_failures(self, best: RetinaRound, ceiling: float, scores: dict[str, float]) -> list[str]:
        """Return the reasons why `best` does not count as converged."""
        goal = self._settings.goal
        fit = self._dataset.proxy_fit
        best_baseline = max(scores, key=lambda name: scores[name])
        failures = []
        if fit and fit.correlation < fit.chance:
            failures.append(
                "The proxy predicts the recorded spikes no better than chance, so these scores say nothing of the "
                "retina. See that each bin follows its frame by less than 0.4 s."
            )
        elif not self._is_stimulus_driven:
            failures.append("The held-out movie hardly drives the cells, so the scores are invalid. It may be blank.")
        if goal is not None and best.correlation < goal * ceiling:
            failures.append(f"The goal of {goal:.0%} of the ceiling was not reached.")
        if best.correlation <= scores[best_baseline]:
            failures.append(f"The Actor did no better than {best_baseline}, which scored {scores[best_baseline]:.3f}.")
        return failures

    def _score_round(self, number: int, validation_correlation: float) -> RetinaRound:
        """Present the held-out movie as the current Actor reduces it, and store and score round `number`."""
        run, step, held_out, model = self._run, self._step, self._held_out, self._model
        progress = self._create_progress("showing the held-out movie")
        reduced = held_out.reduce_movie(self._actor.reducer, model, scale_progress(progress, 0, 0.7))
        response, spikes = reduced.response, held_out.spikes
        with run.create_hdf5(step, f"round-{number:03}") as file:
            file.update({"codes": reduced.codes, "correlations": response.compute_correlations(spikes)})
            file.create_dataset("stimulus", data=_to_uint8(join_clips(reduced.preview_clips)), compression=1)
            file["rates"] = np.concatenate(response.rates[: evaluation.PREVIEW_CLIP_COUNT])
            file.create_dataset("trials", data=held_out.record_raster_trials(reduced.preview_clips), compression=1)

        self._reduced_frames[f"round {number}"] = self._reduce_samples()
        frames = self._reduced_frames | {TRUE_SYSTEM_GROUP: self._originals}
        latent = {name: model.sample_latents(group).cpu().numpy() for name, group in frames.items()}
        run.write_arrays(step, f"latent-{number:03}", latent)
        checkpoints.save_weights(run, step, f"model-{number:03}", model.networks.state_dict())
        checkpoints.save_weights(run, step, f"actor-{number:03}", self._actor.reducer.state_dict())
        original = latent[TRUE_SYSTEM_GROUP]
        squared_distance = np.square(latent[f"round {number}"] - original).mean() / original.var(0).mean()
        return RetinaRound(
            round=number,
            correlation=response.compute_correlation(spikes),
            validation_correlation=validation_correlation,
            predicted_correlation=held_out.correlate_rates(reduced.predicted_rates),
            model_correlation=held_out.correlate_rates(held_out.predict_rates(model, scale_progress(progress, 0.7, 1))),
            poisson_loss=response.compute_poisson_loss(spikes),
            latent_distance=np.sqrt(squared_distance),
        )

    @torch.no_grad()
    def _reduce_samples(self) -> Tensor:
        return self._actor.reducer(self._originals[None])[0]  # type: ignore[no-any-return]

    def _save_held_out(self) -> None:
        """Store the held-out movie and its responses: all of a synthetic movie, or the preview clips of a recording."""
        held_out, store, retina = self._held_out, self._held_out.clip_store, self._dataset.retina
        clip_count = evaluation.PREVIEW_CLIP_COUNT if self._recording.name else None
        clips = dataset.iter_clip_batches(store, lambda *_: self._monitor.raise_if_stopped(), clip_count)
        with self._run.create_hdf5(self._step, "held-out") as file:
            blocks = [_to_uint8(join_clips(frames, not index)) for index, (frames, _) in enumerate(clips)]
            movie = np.concatenate(blocks)
            file.create_dataset("stimulus", data=movie, chunks=(100, *movie.shape[1:]), compression=1)
            file.create_dataset("spikes", data=np.concatenate(held_out.spikes), compression=1)
            file["rates"] = np.concatenate(held_out.response.rates)
            file["correlations"] = held_out.response.compute_correlations(held_out.spikes)
            previews, recorded = store.read_clips(range(len(store))[: evaluation.PREVIEW_CLIP_COUNT])
            file["recorded"] = np.concatenate(recorded)[: None if self._dataset.proxy_fit else 0]
            file.create_dataset("trials", data=held_out.record_raster_trials(previews), compression=1)
        if isinstance(retina, dataset.ProxySystem):
            checkpoints.save_weights(self._run, self._step, "proxy", retina.proxy.state_dict())


def _to_uint8(frames: Real) -> Any:
    return np.rint(255 * frames).astype(np.uint8)
