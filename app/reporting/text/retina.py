"""Format the results of retina steps."""

from app.files.runs.retina_results import RetinaResult, RetinaRound
from app.reporting.text.plurals import format_count

SYSTEM_LABELS = {"emulator": "emulated retina", "proxy": "proxy"}
MAX_NAME_LENGTH = 22


def describe_retina_round(result: RetinaRound) -> str:
    """Return the measured and the predicted correlation of one round."""
    measured, predicted = result.correlation, result.predicted_correlation
    return f"r = {measured:.3f} on held-out movies, where the Model predicted {predicted:.3f}"


def format_retina_result(result: RetinaResult) -> list[str]:
    """Return the lines of the best round's score, the baselines, and the fit of the proxy if there is one."""
    numbers = format_count(result.bottleneck, "number")
    outcome = f"Reduced each frame to {numbers}" if result.converged else f"Reducing to {numbers} did not converge"
    lines = [
        f"{outcome}. Best round, {result.round} of {len(result.rounds)}: r = {result.correlation:.3f} on held-out "
        f"movies, {result.share_of_ceiling:.1%} of the ceiling of {result.ceiling:.3f}.",
        f"Baselines: {', '.join(f'{name} {score:.3f}' for name, score in result.baselines.items())}.",
    ]
    if fit := result.proxy:
        baseline = f"a linear-nonlinear model {fit.linear_nonlinear_correlation:.3f}"
        lines.append(f"On held-out recorded spikes the proxy has r = {fit.correlation:.3f}, and {baseline}.")
    return lines


def format_retina_headline(result: RetinaResult) -> str:
    """Return a one-line summary, for lists of runs."""
    score = f"{result.share_of_ceiling:.0%} of ceiling" if result.converged else "did not converge"
    headline = f"{SYSTEM_LABELS[result.system]}, bottleneck {result.bottleneck}, {score}"
    return f"{headline}, interrupted" if result.interrupted else headline


def shorten_name(name: str) -> str:
    """Return `name`, truncated at its start to `MAX_NAME_LENGTH` characters."""
    return name if len(name) <= MAX_NAME_LENGTH else f"…{name[1 - MAX_NAME_LENGTH :]}"


def summarize_retina(result: RetinaResult, step: int | None = None) -> dict[str, str]:
    """Return the results of the step numbered `step` by label. The labels are keys of `show --json`."""
    height, width = result.frame_shape
    bottleneck = f"{result.bottleneck}, in step {step}" if step else f"{result.bottleneck}"
    summary = {
        "System": "EMULATED retina" if result.system == "emulator" else "fitted PROXY",
        "Recording": shorten_name(result.recording or ""),
        "Pictures": shorten_name(result.pictures or ""),
        "Movies": f"{result.frames:,} frames of {height} × {width}",
        "Cells": f"{result.cells:,}",
        "Networks": result.preset,
        "Bottleneck": bottleneck if result.converged else f"{bottleneck}, not converged",
        "Best round": f"{result.round} of {len(result.rounds)}" + (", interrupted" if result.interrupted else ""),
        "Held-out r": f"{result.correlation:.3f}",
        "Ceiling": f"{result.ceiling:.3f}",
        "Share of ceiling": f"{result.share_of_ceiling:.1%}",
        "Predicted r": f"{result.predicted_correlation:.3f}",
    }
    summary |= {name[0].upper() + name[1:]: f"{score:.3f}" for name, score in result.baselines.items()}
    if fit := result.proxy:
        summary["Proxy, recorded spikes"] = f"{fit.correlation:.3f}{', chance' if fit.correlation < fit.chance else ''}"
        summary["LN model, same spikes"] = f"{fit.linear_nonlinear_correlation:.3f}"
    return summary
