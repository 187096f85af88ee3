"""The field VAE's fidelity over many fibers, against frame count, bench imperfections and `light_weight`."""

import methods
from pages import format_ranges, format_table
from testbed import LAUNCHES, LOW_LIGHT, PAPER

NON_IDEAL_BENCHES = {
    "a 240 × 320 frame, the core off centre, 9 pixels across a grain": {
        "camera": {"frame_shape": (240, 320), "span": 1.3, "offset_px": (8, -40)}
    },
    "1.5 pixels across a grain": {"camera": {"frame_shape": (36, 36)}},
    "1% hot pixels": {"camera": {"hot_pixels": 0.01}},
    "10 photons a pixel": LOW_LIGHT,
    "10% unmodulated light and 5% laser noise": {"slm": {"unmodulated": 0.1}, "launch": {"laser_noise": 0.05}},
}
MIN_CORRELATION = 0.97


def run_trials(settings, seeds, frames_per_input, **config):
    rows = [methods.run_trial(methods.run_field_vae, settings, seed, frames_per_input, **config) for seed in seeds]
    print(settings, frames_per_input, [round(row["digits"], 3) for row in rows], flush=True)
    return rows


def run_frames_benchmark(options):
    benches = [(f"quick, {name}", settings, options.seeds) for name, settings in LAUNCHES.items()]
    if not options.small:
        benches.append(("paper, Fourier plane, one fiber", PAPER | LAUNCHES["Fourier plane"], options.seeds[:1]))
    rows = []
    for name, settings, seeds in benches:
        row = {"bench": name}
        for frames_per_input in (0.5, 0.7):
            results = run_trials(settings, seeds, frames_per_input)
            pass_count = sum(result["digits"] >= MIN_CORRELATION for result in results)
            row[f"{frames_per_input} per input"] = f"{format_ranges(results)['digits']} ({pass_count} of {len(seeds)})"
        automatic = format_ranges(run_trials(settings, seeds, None))
        rows.append(row | {"automatic stopping": f"{automatic['digits']} at {automatic['per input']} per input"})
    return [format_table(rows)]


def run_awkward_benchmark(options):
    rows = [
        {"bench": name} | format_ranges(run_trials(settings, options.seeds[:3], 1.05))
        for name, settings in NON_IDEAL_BENCHES.items()
    ]
    return [format_table(rows, ("bench", "digits"))]


def run_light_benchmark(options):
    rows = []
    for weight in (0, 0.003, 0.03, 0.1, 0.3):
        rows.append({"`light_weight`": str(weight)})
        for name in ("image plane", "Fourier plane"):
            (result,) = run_trials(LAUNCHES[name], options.seeds[:1], 1.05, control={"light_weight": weight})
            rows[-1][name] = f"r {result['digits']:.3f}, light {result['light']:.0%}"
    return [format_table(rows)]
