"""The Lab calls of the retina task, which build an emulated retina or read a recording, and use no bench."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from app.config.schema import RetinaSettings, override_settings
from app.errors import LabError
from app.files.runs.index import is_run_directory
from app.files.runs.retina_results import RetinaResult
from app.files.runs.store import Run, generate_run_path
from app.files.target_sources.target import TargetSource
from app.files.targets import as_source_list
from app.procedures.acquisition.history_recorder import record_history
from app.procedures.events import Monitor
from app.procedures.results import RetinaDemoResult
from app.services.config_store import ConfigStore
from app.services.paths import PathName, expand_path
from app.services.stored_runs import choose_demo_path, open_run

if TYPE_CHECKING:
    from app.files.retina.movie_stream import RetinaRecording
    from drivers.emulator.retina import EmulatedRetina

MAX_HELD_OUT_CLIP_COUNT = 150
MAX_ADAPTATION_CLIP_COUNT = 60  # Training clips to which the emulated retina adapts.
MAX_LISTED_IMAGE_COUNT = 20  # Image names that are stored in the run's manifest.
PROXY_DURATION_FACTOR = 3  # Length of the emulated recording for a proxy, relative to `retina.minutes`.


@dataclass(frozen=True)
class RetinaService:
    """Learns low-dimensional stimuli for a retina."""

    store: ConfigStore

    def learn_stimuli(
        self,
        /,
        run: PathName,
        pictures: TargetSource | Sequence[TargetSource] = (),
        *,
        recording: PathName | None = None,
        proxy: bool = False,
        monitor: Monitor | None = None,
        **settings: Any,
    ) -> RetinaResult:
        """Learn low-dimensional stimuli that evoke the same retinal responses as the originals. It needs no bench.

        Args:
            run: The run directory.
            pictures: The images from which the emulated retina's movies are generated. Default: built-in photographs.
            recording: A file of stimuli and spikes. A proxy network that is fitted to it replaces the emulated retina.
            proxy: Whether to use a proxy that is fitted to a recording of the emulated retina.
            monitor: Receives events, and can stop the step.
            **settings: Overrides of keys in the config's `retina` section, such as `bottleneck=4`.

        Returns:
            The response correlations of each round, and their noise ceiling.

        Raises:
            LabError: An input or a setting is invalid, or `run` is a fiber run. No run is created in these cases.
        """
        from app.files.retina.array_discovery import is_recording
        from app.files.retina.recordings import read_recording

        options, monitor = override_settings(self.store.config.retina, **settings), monitor or Monitor()
        directory, sources = expand_path(run), as_source_list(pictures)
        if recording is not None and settings.get("minutes"):
            raise LabError("minutes applies only to emulated movies. Omit it: a proxy uses all of a recording.")
        if recording is not None and sources:
            raise LabError("A recording contains its own stimulus, so give either pictures or a recording.")
        for source in sources:
            if isinstance(source, str | PathLike) and is_recording(Path(source)):
                raise LabError(f"{source} contains spikes, so give it as the recording (--recording), not as pictures.")
        if is_run_directory(directory) and (stored_run := Run(directory)).manifest.steps and not stored_run.is_retina:
            raise LabError(f"{directory} is a fiber's run. Choose another directory for the retina task.")
        if recording is not None:
            data = read_recording(expand_path(recording), partial(monitor.report_progress, "Checking the recording"))
            retina, warnings, proxy = None, list[str](), True
        else:
            duration_factor = PROXY_DURATION_FACTOR if proxy else 1
            data, retina, warnings = create_emulated_recording(options, sources, duration_factor, monitor)
        from app.procedures.retina.dataset import require_clip_disk_space
        from app.procedures.retina.train import learn_reduced_stimuli

        require_clip_disk_space(directory, data, options, proxy)
        config = self.store.config.model_copy(update={"retina": options})
        with Run.open_locked(directory, seed_if_new=options.seed) as locked_run, record_history(locked_run, monitor):
            return learn_reduced_stimuli(locked_run, config, data, retina, proxy, warnings, monitor)

    def run_demo(self, /, run: PathName | None = None, **options: Any) -> RetinaDemoResult:
        """Call `retina` on the built-in photographs, and save a figure of the step in the run.

        Args:
            run: The run directory. Default: a new one in `runs/`.
            **options: Keyword arguments of `retina`.

        Returns:
            The result of `retina`, with the paths of the run and the figure.

        Raises:
            LabError: As for `retina`.
        """
        directory = expand_path(run) if run else generate_run_path("retina")
        result = self.learn_stimuli(directory, **options)
        from app.reporting.pdf_report import save_report_image

        save_report_image(open_run(directory), figure_path := choose_demo_path(directory))
        return RetinaDemoResult(**dict(result), run=directory, picture=figure_path)


def create_emulated_recording(
    settings: RetinaSettings, sources: Sequence[TargetSource], duration_factor: int, monitor: Monitor
) -> "tuple[RetinaRecording, EmulatedRetina, list[str]]":
    """Generate movies from the images in `sources`, and an emulated retina that is adapted to them.

    The training movie lasts `duration_factor * settings.minutes`. Also returns a warning for each unusable file.
    """
    from app.files.retina.synthetic_movies import load_images, make_movies
    from drivers.emulator.retina import EmulatedRetina
    from models.retina.clips import BIN_DURATION_S, CLIP_BIN_COUNT, CLIP_FRAME_COUNT, HISTORY_FRAME_COUNT

    images, warnings = load_images(sources, monitor.raise_if_stopped)
    clip_count = round(settings.minutes * 60 / BIN_DURATION_S / CLIP_BIN_COUNT)
    training_length = HISTORY_FRAME_COUNT + duration_factor * clip_count * CLIP_BIN_COUNT
    held_out_length = HISTORY_FRAME_COUNT + min(max(clip_count // 3, 2), MAX_HELD_OUT_CLIP_COUNT) * CLIP_BIN_COUNT
    movies = make_movies(images, EmulatedRetina.shape, training_length, held_out_length, settings.seed)
    adaptation_range = range(CLIP_FRAME_COUNT * min(clip_count, MAX_ADAPTATION_CLIP_COUNT))
    frames = np.concatenate(list(replace(movies.training, frame_range=adaptation_range).iter_blocks()))
    adaptation_clips = frames.reshape(-1, CLIP_FRAME_COUNT, *EmulatedRetina.shape) / np.float32(movies.value_range[1])
    names = [str(source) if isinstance(source, str | PathLike) else "an array" for source in sources]
    image_names = ", ".join(names[:MAX_LISTED_IMAGE_COUNT])
    if len(names) > MAX_LISTED_IMAGE_COUNT:
        image_names += f" and {len(names) - MAX_LISTED_IMAGE_COUNT:,} more"
    return replace(movies, image_names=image_names or None), EmulatedRetina(settings.seed, adaptation_clips), warnings
