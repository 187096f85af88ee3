"""Covariance-free solvers against exact ones, on rows of the DCT. As a script, it solves the largest problem."""

import json
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import torch
from pages import format_table

from models.core.compute import ComputeContext, ignore_progress
from models.core.training import minimize_loss
from models.inverse import unrolling as unrolled
from models.inverse.operators import CosineRows
from models.inverse.sparse_bayes import sparse_bayes

NOISE, ITERATION_COUNT, LARGE_UNKNOWN_COUNT = 0.01, 50, 250_000
SIGNAL_COUNT, STEP_COUNT, LEARNING_RATE = 20, 60, 0.6
DEVICE = ComputeContext.from_names().device


def create_problem(size, seed, *batch):
    """Return (operator, z, y) as in the authors' demo: `size` / 4 rows, and `size` / 16 nonzeros uniform in ±2."""
    torch.manual_seed(seed)
    operator, z = CosineRows(size, torch.randperm(size)[: size // 4].to(DEVICE)), torch.zeros(*batch, size)
    z[..., torch.randperm(size)[: size // 16]] = 4 * torch.rand(*batch, size // 16) - 2
    return operator, z.to(DEVICE), operator.forward(z.to(DEVICE)) + NOISE * torch.randn(*batch, size // 4).to(DEVICE)


def measure_solver(solve, z):
    start_time = time.perf_counter()
    mean, variance = solve()
    error = float((mean - z).norm() / z.norm())  # also synchronises a GPU
    row = {"error": error, "seconds": time.perf_counter() - start_time}
    return (
        row
        if variance is None
        else row | {"covered": float(((mean - z).abs() < 1.96 * variance.sqrt())[z != 0].float().mean())}
    )


def format_comparison(rows):
    """Format `rows` as a table, with speed-ups relative to the first method."""
    baseline_rows = next(iter(rows.values()))
    table_rows = []
    for name, method_rows in rows.items():
        speedups = [
            baseline["seconds"] / trial["seconds"] for baseline, trial in zip(baseline_rows, method_rows, strict=True)
        ]
        table_row = {"method": name, "error": ", ".join(f"{row['error']:.2%}" for row in method_rows)}
        table_row |= {
            "s": ", ".join(f"{row['seconds']:.2f}" for row in method_rows),
            "times faster": ", ".join(f"{speedup:.0f}" for speedup in speedups),
        }
        if "covered" in method_rows[0]:
            table_row["nonzeros covered"] = f"{sum(row['covered'] for row in method_rows) / len(method_rows):.0%}"
        table_rows.append(table_row)
    return format_table(table_rows)


def invert_posterior_precision(gram, precision):
    """Return the posterior covariance by a float32 Cholesky factorisation, torch's fastest method."""
    return torch.cholesky_inverse(torch.linalg.cholesky(gram + torch.diag(precision)))


def run_full_inverse_em(operator, y):
    matrix = operator.to_dense()
    gram, projection = matrix.T @ matrix / NOISE**2, y @ matrix / NOISE**2
    prior = (y.square().sum() / len(y)).expand(len(projection))
    for _ in range(ITERATION_COUNT + 1):
        covariance = invert_posterior_precision(gram, 1 / prior)
        mean, variance = covariance @ projection, covariance.diagonal()
        prior = mean.square() + variance
    return mean, variance


def run_sparse_bayes(operator, y, solver):
    posterior = sparse_bayes(operator, y, NOISE, iterations=ITERATION_COUNT, solver=solver).posterior
    assert posterior.converged
    return posterior.mean, posterior.variance


def run_cofem_benchmark(options):
    methods = {
        "EM with a full inverse": run_full_inverse_em,
        "exact EM, M × M": lambda operator, y: run_sparse_bayes(operator, y, "exact"),
        "covariance-free": lambda operator, y: run_sparse_bayes(operator, y, "auto"),
    }
    rows = {name: [] for name in methods}
    run_sparse_bayes(*create_problem(4096, 0)[::2], "cg")  # loads the libraries
    for seed in options.seeds[:2]:
        operator, z, y = create_problem(4096, seed)
        for name, method in methods.items():
            rows[name].append(measure_solver(lambda method=method, operator=operator, y=y: method(operator, y), z))
    peak_bytes = 0
    with psutil.Popen([sys.executable, __file__, str(options.first_seed)], stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.02)
        large_result = json.loads(process.stdout.read())
    error, seconds = large_result["error"], large_result["seconds"]
    cost = f"{seconds:.0f} s, with a peak of {peak_bytes / 1e9:.2f} GB for the whole process"
    return [
        format_comparison(rows),
        f"With {LARGE_UNKNOWN_COUNT:,} unknowns, the covariance-free solver reaches {error:.2%} in {cost}.",
    ]


def learn_precisions(operator, y, gradient_type):
    """Learn each unknown's precision with Adam. Return the posterior means, and None for the variances."""
    log_precision, noise_precision = (
        (-y.var().log()).repeat(operator.shape[1]).requires_grad_(),
        y.new_full(y.shape[1:], NOISE**-2),
    )

    def create_model():
        return unrolled.Latent(
            operator, log_precision.exp(), noise_precision, column_power=operator.column_power, tolerance=1e-8
        )

    def compute_em_losses(_):
        with torch.no_grad():
            covariance = invert_posterior_precision(gram, log_precision.exp())
            moments = (noise_precision * y @ matrix @ covariance).square().mean(0) + covariance.diagonal()
        return [(log_precision.exp() * moments - log_precision).sum() / 2]

    def compute_likelihood_losses(_):
        covariance = matrix * (-log_precision).exp() @ matrix.T + torch.diag(1 / noise_precision)
        return [-torch.distributions.MultivariateNormal(0 * y[0], covariance, validate_args=False).log_prob(y).mean()]

    if gradient_type in ("full", "woodbury"):
        matrix = operator.to_dense()
        gram = matrix.T * noise_precision @ matrix if gradient_type == "full" else None
        minimize_loss(
            [log_precision],
            LEARNING_RATE,
            STEP_COUNT,
            compute_em_losses if gradient_type == "full" else compute_likelihood_losses,
            ignore_progress,
        )
    else:
        unrolled.fit([log_precision], lambda _: (create_model(), y), STEP_COUNT, LEARNING_RATE, gradient_type)
    with torch.no_grad():
        return replace(create_model(), tolerance=0).estimate_latents(y, 200), None


def run_unrolling_benchmark(options):
    gradient_types = {
        "gradient EM with a full inverse": "full",
        "the dense likelihood's gradient, M × M": "woodbury",
        "unrolling, output gradient": "output",
        "unrolling, network gradient": "network",
    }
    rows = {name: [] for name in gradient_types}
    learn_precisions(*create_problem(64, 0, 2)[::2], "output")  # loads the libraries
    for seed in options.seeds[:2]:
        operator, z, y = create_problem(4096, seed, SIGNAL_COUNT)
        for name, gradient_type in gradient_types.items():
            rows[name].append(
                measure_solver(
                    lambda gradient_type=gradient_type, operator=operator, y=y: learn_precisions(
                        operator, y, gradient_type
                    ),
                    z,
                )
            )
    return [format_comparison(rows)]


if __name__ == "__main__":
    rows, truth, signal = create_problem(LARGE_UNKNOWN_COUNT, int(sys.argv[1]))
    print(json.dumps(measure_solver(lambda: run_sparse_bayes(rows, signal, "auto"), truth)))
