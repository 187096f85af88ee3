"""Imported data: a real recording compared with GGS 2-1, and a measured matrix compared with the known-matrix limit."""

import io
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pages import format_table
from testbed import time_call

from app.files.formats.hdf5 import read_arrays
from benchmarks.fiber_baselines import optimize_masks_with_adam
from fiberpilot import Config, Lab
from models.core.compute import ComputeContext, ignore_progress
from models.core.control_loop import SampleBatch
from models.core.metrics import compute_pearson, compute_speckle_correlation
from models.fiber.base import ModelSetup
from models.fiber.preprocessing.binning import Binning
from models.fiber.transmission.ggs import GGS
from models.fiber.transmission.operator import Transmission

FRAME_COUNTS = (128, 256, 512, 3000)
TWO_PI_LEVEL = 255


def load_array(recording, name):
    """Return the array `name`, such as train/frames.npy, from the recording's zip archive or unpacked directory."""
    if recording.is_dir():
        return np.load(next(recording.rglob(name)))
    with zipfile.ZipFile(recording) as archive:
        member = next(member for member in archive.namelist() if member.endswith(name))
        return np.load(io.BytesIO(archive.read(member)))


def convert_levels(levels):
    return torch.from_numpy(levels * (2 * np.pi / TWO_PI_LEVEL)).float().view(-1, 8, 8)


def run_recording_benchmark(options):
    names = "train/levels.npy", "train/frames.npy", "dark/frames.npy", "test/levels.npy", "test/frames.npy"
    levels, frames, dark, test_levels, test_frames = (load_array(options.recording, name) for name in names)
    lab, compute, rows = Lab(Config()), ComputeContext.from_names(), []

    def score_frames(predicted):
        stacks = (torch.from_numpy(stack).double() for stack in (predicted, test_frames))
        return f"{compute_speckle_correlation(*stacks):.3f}"

    def import_frames(run, frame_count):
        return lab.import_recording(
            run, levels[:frame_count], frames[:frame_count], dark=dark, two_pi_level=TWO_PI_LEVEL
        )

    def fit_ggs(frame_count):
        """Retrieve each raw pixel from all `count` frames, with none held out."""
        counts = torch.from_numpy(frames[:frame_count] - dark.mean(0)).float()
        model = GGS(Binning.create_identity(counts.shape[1:], compute.device), ModelSetup((8, 8), 255, compute))
        model.fit_probes(
            model.bin_samples(SampleBatch(convert_levels(levels[:frame_count]), counts, torch.ones(frame_count))),
            0,
            0,
            ignore_progress,
        )
        return model

    fit_ggs(64)  # loads the libraries
    for frame_count in FRAME_COUNTS:
        with tempfile.TemporaryDirectory() as run:
            _, import_s = time_call(partial(import_frames, run, frame_count))
            row = {
                "training frames": f"{frame_count:,}",
                "FiberPilot": score_frames(lab.predict_frames(run, test_levels)),
            }
            row["with `--settled`"] = score_frames(lab.predict_frames(run, test_levels, settled=True))
        model, ggs_s = time_call(partial(fit_ggs, frame_count))
        row["GGS 2-1"] = score_frames(model.predict_frames(convert_levels(test_levels)).cpu().numpy())
        rows.append(row | {"FiberPilot, s": f"{import_s:.1f}", "GGS 2-1, s": f"{ggs_s:.1f}"})
    return [format_table(rows)]


def run_imported_matrix_benchmark(options):
    arrays, lab, rows = np.load(options.step_index_matrix), Lab(Config()), []
    for output, input_ in np.ndindex(2, 2):
        profiles = arrays["modes_out"][:, output], arrays["modes_in"][:, input_]
        matrix = (
            profiles[0].reshape(len(profiles[0]), -1).T @ arrays["tm"][0] @ profiles[1].reshape(len(profiles[1]), -1)
        )
        with tempfile.TemporaryDirectory() as run:
            _, import_s = time_call(lambda run=run, matrix=matrix: lab.import_matrix(run, matrix))
            result, solve_s = time_call(lambda run=run: lab.solve_masks(run, "digits:30"))
            targets = torch.from_numpy(read_arrays(Path(run, "step-002", "targets.h5"), "targets")["targets"]).flatten(
                1
            )
        true_matrix = torch.from_numpy(np.pad(matrix.T, ((0, 1), (0, 0)))).cfloat()
        transmission = Transmission.from_matrix(
            true_matrix, len(matrix), result.masks.shape[1:], ComputeContext.from_names("cpu", "float32")
        )
        row = {"polarisation in, out": f"{input_}, {output}"}
        for name, masks in (
            ("`solve`", torch.from_numpy(result.masks)),
            ("limit", optimize_masks_with_adam(transmission, targets, 500, 0.3)),
        ):
            intensity = (torch.exp(1j * masks.flatten(1)) @ true_matrix[:-1]).abs().square()
            row[name] = f"{compute_pearson(intensity, targets).mean():.3f}"
        rows.append(row | {"import, s": f"{import_s:.1f}", "solve, s": f"{solve_s:.1f}"})
    return [format_table(rows)]
