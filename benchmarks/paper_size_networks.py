"""The paper's dense networks at the paper's own size: 51 × 51 inputs, and 20,000 frames in each round."""

import tempfile

import numpy as np
import torch
from pages import format_table
from testbed import PAPER, Testbed, time_call

from app.files.targets import load_digits

FRAMES_PER_ROUND = 20_000
CPU_ROUND_COUNT, GPU_ROUND_COUNT = 4, 20
WARP_STD = 0.08  # of each entry of a digit's affine transform


def generate_targets(seed):
    """Return random warps of the built-in digits. All copies of a digit are held out, or none is."""
    digits = torch.from_numpy(load_digits()).float()[:, None]
    digits = digits.repeat(FRAMES_PER_ROUND // len(digits), 1, 1, 1)
    noise = torch.randn(len(digits), 2, 3, generator=torch.Generator().manual_seed(seed))
    grid = torch.nn.functional.affine_grid(torch.eye(2, 3) + WARP_STD * noise, digits.shape, align_corners=False)
    return np.asarray(torch.nn.functional.grid_sample(digits, grid, align_corners=False)[:, 0])


def run_dense_paper_benchmark(options):
    testbed = Testbed(PAPER, options.seeds[0])
    round_count = GPU_ROUND_COUNT if testbed.compute.device.type == "cuda" else CPU_ROUND_COUNT
    with tempfile.TemporaryDirectory() as run:
        calibration, calibration_s = time_call(lambda: testbed.lab.calibrate(run, FRAMES_PER_ROUND, model="dense"))
        print(calibration, calibration_s, flush=True)
        targets = generate_targets(testbed.seed)
        control, control_s = time_call(lambda: testbed.lab.control(run, targets, rounds=round_count, goal=1))
    row = {"random frames": calibration.frames, "held-out speckle": calibration.held_out_correlation}
    row |= {f"round {result.round}": result.held_out_correlation for result in control.rounds}
    return [format_table([row | {"seconds": calibration_s + control_s}])]
