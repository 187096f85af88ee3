"""The paper's dense networks on a fiber of 100 modes: its Fig. 1a over seeds, and a gallery like its Fig. 4."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from methods import HELD_OUT
from pages import format_ranges, format_table, open_figure
from testbed import Testbed

from app.files.formats.hdf5 import read_arrays
from app.files.runs.store import read_block
from models.core.metrics import compute_pearson
from models.fiber.transmission.operator import to_input_fields

ROUND_COUNT, SEED_COUNT, GALLERY_TARGET_COUNT = 20, 3, 8


def create_bench_settings(modulation):
    slm = {"input_shape": (16, 16), "modulation": modulation}
    return {"fiber": {"core_um": 15.3}, "slm": slm, "camera": {"frame_shape": (32, 32)}}


def compute_correlation_limit(testbed, targets, modulation):
    """Return the noise-free r of the best masks for `modulation`, from 600 Adam steps on the true matrix."""
    targets = torch.from_numpy(targets).flatten(1).to(testbed.compute.device)
    parameters = (
        torch.randn(len(targets), testbed.input_count, generator=torch.Generator().manual_seed(0)).mul(0.1).to(targets)
    )
    optimizer = torch.optim.Adam([parameters.requires_grad_()], 0.2)
    for _ in range(600):
        fields = (
            to_input_fields(parameters)
            if modulation == "phase"
            else torch.nn.functional.pad(parameters.sigmoid(), (0, 1), value=1)
        )
        correlations = compute_pearson(((fields + 0j) @ testbed.true_matrix[:, 0]).abs().square(), targets)
        optimizer.zero_grad()
        (-correlations.sum()).backward()
        optimizer.step()
    return correlations.mean().item()


def save_gallery(path, title, images_by_label, correlations):
    """Save a figure with one row per label and one column per target, with each target's r below it."""
    with open_figure(path, len(images_by_label), GALLERY_TARGET_COUNT, size=(1.5, 1.7)) as (figure, axes):
        figure.suptitle(title)
        for (label, images), row_axes in zip(images_by_label.items(), axes, strict=True):
            row_axes[0].set_ylabel(label)
            for axis, image in zip(row_axes, images, strict=False):
                axis.imshow(image, cmap="gray", vmin=0)
                axis.set(xticks=[], yticks=[])
        for axis, correlation in zip(axes[-1], correlations, strict=False):
            axis.set_xlabel(f"r = {correlation:.3f}")


def train_networks(modulation, seed, gallery_path):
    """Return r and the paper's loss per round on the held-out digits, and a table row.

    Saves a gallery to `gallery_path` unless it is None.
    """
    testbed = Testbed(create_bench_settings(modulation), seed)
    with tempfile.TemporaryDirectory() as run:
        calibration = testbed.lab.calibrate(run, model="dense")
        control = testbed.lab.control(run, "digits:1000", rounds=ROUND_COUNT, goal=1)
        step = Path(run, "step-002")
        targets = read_arrays(step / "targets.h5", "targets")["targets"]
        frames, masks = (
            np.zeros((ROUND_COUNT, *targets.shape), np.float32),
            np.zeros((ROUND_COUNT, 1000, 16, 16), np.float32),
        )
        for block in map(read_block, step.glob("frames-*.h5")):
            if block.role == "target":
                frames[block.round - 1, block.index] = block.frames * ~testbed.bench.camera.hot_pixel_mask
                masks[block.round - 1, block.index] = block.masks
        best_correlations = read_arrays(step / f"round-{control.round:03}.h5", "measured_correlation")[
            "measured_correlation"
        ]
    targets, frames, masks = targets[HELD_OUT], frames[:, HELD_OUT], masks[:, HELD_OUT]
    if gallery_path:
        title = f"Dense networks, {modulation} inputs, emulated fiber of 100 modes: held-out digits"
        index = control.round - 1
        save_gallery(
            gallery_path,
            title,
            {"Target": targets, "Mask": masks[index], "Camera": frames[index]},
            best_correlations[HELD_OUT],
        )
    losses = np.square(frames / frames.max((2, 3), keepdims=True) - targets).mean((1, 2, 3))
    correlations = [round_result.held_out_correlation for round_result in control.rounds]
    row = {"random frames": calibration.frames, "round 1": correlations[0], "best round": control.held_out_correlation}
    print(modulation, seed, row, flush=True)
    return correlations, losses, row | {"known-matrix limit": compute_correlation_limit(testbed, targets, modulation)}


def run_dense_benchmark(options):
    rows, galleries = [], []
    with open_figure(options.out / "dense-rounds.png", 1, 2, size=(5, 3.4), sharex=True) as (
        _,
        ((loss_axis, correlation_axis),),
    ):
        for modulation in ("amplitude", "phase"):
            gallery_path = options.out / f"dense-{modulation}.png"
            seeds = options.seeds[:SEED_COUNT]
            correlations, losses, results = zip(
                *(train_networks(modulation, seed, gallery_path if seed == seeds[0] else None) for seed in seeds),
                strict=True,
            )
            for axis, values in ((loss_axis, losses), (correlation_axis, correlations)):
                axis.errorbar(
                    range(1, ROUND_COUNT + 1),
                    np.mean(values, 0),
                    np.std(values, 0),
                    capsize=2,
                    label=f"{modulation} inputs",
                )
            rows.append({"inputs": modulation} | format_ranges(results))
            galleries.append(f"![Targets, {modulation} masks and camera frames]({gallery_path.name})")
        loss_axis.set(xlabel="round", ylabel="mean squared error", xticks=[1, *range(5, ROUND_COUNT + 1, 5)])
        correlation_axis.set(xlabel="round", ylabel="r, on the emulated camera")
        correlation_axis.axhline(0.9, color="grey", ls="--", lw=0.9, label="published")
        correlation_axis.legend(frameon=False)
    return [format_table(rows), "![Loss and correlation by round](dense-rounds.png)", *galleries]
