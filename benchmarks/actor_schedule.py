"""Learn the unrolled Actor's initial schedule, and print it beside the stored SCHEDULE with the score of each.

    python benchmarks/actor_schedule.py [--matrix FILE]

Training starts from a constant schedule, and minimises the Actor's loss through the true matrices of emulated fibers,
with digits and photographs as targets. --matrix adds a measured fiber. The score is the mean correlation on other
fibers and other targets. The stored numbers were learned on the same types of fiber and target, but their seeds and
optimiser settings were not recorded, so this script does not reproduce them digit for digit.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from skimage import color, data

from app.files.target_sources.placement import TargetRenderer
from app.files.targets import load_digits, load_targets
from fiberpilot import Config, Lab
from models.core.compute import ComputeContext, ignore_progress
from models.fiber.mask_optimization.unrolled import SCHEDULE, ProjectionLoss, UnrolledActor
from models.fiber.preprocessing.speckle_statistics import find_core_circle
from models.fiber.transmission.gauge import estimate_phase_gauge
from models.fiber.transmission.operator import Transmission

ROW_NAMES = ("log step size", "logit of momentum", "look-ahead")
CONSTANT_SCHEDULE = tuple((value,) * len(SCHEDULE[0]) for value in (-2.5, 0.0, 0.0))
TRAINING_PHOTOGRAPHS, HELD_OUT_PHOTOGRAPHS = ("camera", "moon", "astronaut"), ("coins", "chelsea", "coffee")
TINY_BENCH = {"fiber": {"core_um": 12}, "slm": {"input_shape": (14, 14)}, "camera": {"frame_shape": (26, 26)}}
LEARNING_RATE = 0.2  # initial step of each number in the schedule
MODEL_ERROR = 0.02  # field error variance of a converged calibration, which the Actor's loss allows for
UNROLLED_STEP_COUNT, LIGHT_WEIGHT = Config().actor.unrolled_steps, Config().control.light_weight


def load_photograph(name):
    """Return a square greyscale crop of the scikit-image photograph `name`."""
    image = getattr(data, name)()
    image = color.rgb2gray(image) if image.ndim == 3 else image
    return image[: min(image.shape), : min(image.shape)]


def create_problem(bench_settings, seed, images, compute):
    """Return the Actor's loss through one emulated fiber, and `images` as (T, P) targets on its core."""
    with Lab(Config(bench={"driver": "emulator", "seed": seed, **bench_settings})) as lab:
        fields = torch.from_numpy(lab.bench.compute_true_matrix()).to(compute.device, torch.complex64)
        input_shape, frame_shape = lab.bench.input_shape, tuple(fields.shape[1:])
    envelope = fields.abs().square().sum(0)
    core_mask = envelope > 1e-3 * envelope.max()
    matrix = fields[:, core_mask]
    # Phase conjugation assumes a flat output phase, which a fitted Model also has.
    rotation, _ = estimate_phase_gauge(matrix[:-1], core_mask, core_mask[core_mask])
    transmission = Transmission.from_matrix(
        matrix * rotation, math.prod(frame_shape), input_shape, compute, MODEL_ERROR
    )
    renderer = TargetRenderer(load_targets(images).targets, frame_shape, find_core_circle(envelope))
    targets = torch.from_numpy(renderer.render_batch(range(len(images)))).to(compute.device)[:, core_mask]
    return ProjectionLoss(transmission, LIGHT_WEIGHT), targets


def evaluate_schedule(knots, problem):
    """Return the mean loss and the mean correlation of the (3, 8) schedule `knots`. Both are differentiable."""
    objective, targets = problem
    schedule = torch.nn.functional.interpolate(knots[None], UNROLLED_STEP_COUNT, mode="linear", align_corners=True)[0]
    actor = UnrolledActor(UNROLLED_STEP_COUNT, LIGHT_WEIGHT, knots.device)
    phases, _ = torch.func.functional_call(actor, {"schedule": schedule}, (objective, targets, ignore_progress))
    loss, _, correlation = objective.evaluate_phases(phases, objective.normalize_targets(targets))
    return loss.mean(), correlation.mean()


def train_schedule(problems, step_count, device):
    """Return the schedule after `step_count` sign-gradient steps, with a linearly decaying learning rate."""
    knots = torch.tensor(CONSTANT_SCHEDULE, device=device, requires_grad=True)
    for step in range(step_count):
        # As in `UnrolledActor.fit`, only the sign of each gradient is used, because its magnitude is erratic.
        signs = [torch.autograd.grad(evaluate_schedule(knots, problem)[0], knots)[0].sign() for problem in problems]
        knots.data -= LEARNING_RATE * (1 - step / step_count) * torch.stack(signs).mean(0)
    return knots.detach()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--matrix", type=Path, help="a measured transmission matrix to add to the emulated fibers")
    parser.add_argument("--steps", type=int, default=200, help="training steps. Default: 200")
    parser.add_argument("--digits", type=int, default=13, help="digits among each fiber's targets. Default: 13")
    parser.add_argument("--seed", type=int, default=0, help="of the training fibers; held-out fibers use seed + 1")
    parser.add_argument("--tiny", action="store_true", help="use fibers of 62 modes, as a smoke test")
    options = parser.parse_args()

    compute = ComputeContext.from_names(precision="float32")
    benches = [(TINY_BENCH if options.tiny else {}) | {"launch": {"plane": plane}} for plane in ("image", "fourier")]
    if options.matrix:
        benches.append({"matrix": {"file": options.matrix.resolve()}})
    digits = load_digits()
    training_images = [*digits[: options.digits], *map(load_photograph, TRAINING_PHOTOGRAPHS)]
    held_out_images = [*digits[::-1][: options.digits], *map(load_photograph, HELD_OUT_PHOTOGRAPHS)]
    training = [create_problem(bench, options.seed, training_images, compute) for bench in benches]
    held_out = [create_problem(bench, options.seed + 1, held_out_images, compute) for bench in benches]

    schedules = {
        "initial": torch.tensor(CONSTANT_SCHEDULE, device=compute.device),
        "stored": torch.tensor(SCHEDULE, device=compute.device),
        "learned": train_schedule(training, options.steps, compute.device),
    }
    for name, knots in schedules.items():
        loss, correlation = np.mean([list(map(float, evaluate_schedule(knots, problem))) for problem in held_out], 0)
        print(f"{name} schedule: held-out correlation {correlation:.4f}, loss {loss:.4f}")
        for row_name, row in zip(ROW_NAMES, knots.tolist(), strict=True):
            print(f"    ({', '.join(f'{value:.2f}' for value in row)}),  # {row_name}")


if __name__ == "__main__":
    main()
