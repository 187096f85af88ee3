"""Every method on the same benches: r against frame count, with time, memory and power on target."""

import methods
from pages import format_table, open_figure
from testbed import LOW_LIGHT, PAPER, TARGETS, run_in_subprocess

# Name -> (method, frames per macropixel on the small benches, the same on `paper`). None lets the method choose.
METHODS = {
    "field VAE": (methods.run_field_vae, (0.4, 0.5, 0.7, 1.05), (0.5, 0.7)),
    "GGS 2-1": (methods.run_ggs, (2, 3, 4, 5), ()),
    "phase stepping": (methods.run_phase_stepping, (None,), (None,)),
    "dense networks": (methods.run_dense_networks, (None,), ()),
    "complex fields": (methods.run_complex_fields, (0.7, 1.05, 2), (1.05,)),
    "known matrix, conjugation": (methods.run_phase_conjugation, (None,), (None,)),
    "known matrix, our Actor": (methods.run_actor_on_true_matrix, (None,), (None,)),
    "known matrix, optimum": (methods.run_adam_on_true_matrix, (None,), (None,)),
}
COLUMNS = ("frames", "per input", "seconds", "memory", *TARGETS, "light")


def run_rivals_benchmark(options):
    benches = {"quick": {}, "quick, 10 photons a pixel": LOW_LIGHT, "paper": PAPER}
    if options.matrix:
        benches["measured fiber"] = {"matrix": {"file": options.matrix.resolve()}}
    results, blocks = {}, []
    for bench, settings in benches.items():
        if options.small and settings is PAPER:
            continue
        rows = results[bench] = []
        for name, (method, small_bench_counts, paper_counts) in METHODS.items():
            frame_counts = paper_counts if settings is PAPER else small_bench_counts
            if method is methods.run_field_vae and "matrix" in settings:
                frame_counts = (0.1, 0.15, 0.25, 0.5, 1.05)  # this fiber has far fewer modes than macropixels
            for frames_per_input in frame_counts:
                row = run_in_subprocess(
                    methods.run_trial, method, settings, options.seeds[0], frames_per_input, tuple(TARGETS)
                )
                rows.append({"method": name} | row)
                print(bench, rows[-1], flush=True)
        blocks += [f"### {bench}", format_table(rows, ("method", *COLUMNS))]
    return [plot_results(results, options.out / "rivals.png"), *blocks]


def plot_results(results, path):
    with open_figure(path, len(TARGETS), len(results), sharex=True, sharey=True) as (figure, axes):
        for (bench, rows), column in zip(results.items(), axes.T, strict=True):
            column[0].set_title(f"{bench} (emulated)", size=10)
            column[-1].set_xlabel("frames per input")
            for name, axis in zip(TARGETS, column, strict=True):
                for index, method in enumerate(METHODS):
                    method_rows = [row for row in rows if row["method"] == method]
                    style = {"color": f"C{index}", "label": method}
                    if method_rows and "frames" in method_rows[0]:
                        axis.semilogx(
                            [row["per input"] for row in method_rows],
                            [row[name] for row in method_rows],
                            "o-",
                            ms=4,
                            **style,
                        )
                    elif method_rows:
                        axis.axhline(method_rows[0][name], ls="--", lw=0.9, zorder=1, **style)
                axis.set(yscale="logit", ylim=(0.1, 0.9996))
                axis.set_yticks(ticks := [0.2, 0.5, 0.8, 0.9, 0.97, 0.99, 0.999], ticks)
                axis.minorticks_off()
                axis.set_xticks(ticks := [0.1, 0.5, 1, 2, 5, 10, 30], ticks)
                if column[0] is axes[0, 0]:
                    axis.set_ylabel(f"r, {name}")
        figure.legend(
            *axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=len(results), frameon=False
        )
    return f"![Correlation against frames, for each method, bench and target set]({path.name})"
