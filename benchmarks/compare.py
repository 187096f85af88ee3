"""Run every method on the same emulated benches, and write the tables and plots of the performance pages.

python benchmarks/compare.py --matrix FILE.npz      all sections
python benchmarks/compare.py frames actor --small   some sections, without the paper's size
python benchmarks/compare.py recording --recording lab_random_phase_64_002.zip
"""

import argparse
import importlib
import os
import platform
from pathlib import Path

import torch
from pages import write_section

from models.core.compute import ComputeContext

# Section name -> module with `run_<name>_benchmark(options)`. Modules are imported lazily: `focus` needs OpenWFS.
SECTIONS = {
    "recording": "imports",
    "imported_matrix": "imports",
    "rivals": "method_comparison",
    "channels": "real_fibers",
    "latents": "real_fibers",
    "bends": "real_fibers",
    "frames": "fidelity",
    "calibration": "speed",
    "presets": "presets",
    "releases": "releases",
    "actor": "speed",
    "device": "speed",
    "overlap": "speed",
    "focus": "focus",
    "recover": "moving",
    "drift": "moving",
    "hold": "moving",
    "dense": "paper_networks",
    "dense_paper": "paper_size_networks",
    "awkward": "fidelity",
    "light": "fidelity",
    "overhead": "bench_speed",
    "faults": "bench_speed",
    "retina": "retina",
    "retina_proxy": "retina",
    "retina_sizes": "retina",
    "retina_interfaces": "retina",
    "beads": "imaging",
    "samples": "imaging",
    "denoisers": "imaging",
    "clusters": "imaging",
    "imaging_interfaces": "imaging_speed",
    "cofem": "solvers",
    "unrolling": "solvers",
    "scale": "interfaces",
    "interfaces": "interfaces",
    "mishaps": "fault_injection",
}
# Section name -> (option that gives its measured data, description of the data).
MEASURED_DATA = {
    "recording": ("recording", "a real recording"),
    "imported_matrix": ("step_index_matrix", "a measured matrix"),
}
LARGE_SECTIONS = ("calibration", "device", "dense_paper", "retina_sizes")


def machine():
    """Return a description of the processor, the precision and the torch version."""
    compute = ComputeContext.from_names()
    cuda = compute.device.type == "cuda"
    processor = torch.cuda.get_device_name() if cuda else f"{os.cpu_count()} {platform.machine()} CPU cores"
    return f"{processor}, {str(compute.dtype).removeprefix('torch.')}, torch {torch.__version__}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of:  {', '.join(SECTIONS)}. Default: all")
    parser.add_argument(
        "--matrix", type=Path, help="a measured transmission matrix, for `rivals`; a series, for `recover` and `hold`"
    )
    parser.add_argument("--recording", type=Path, help="lab_random_phase_64_002.zip or its directory, for `recording`")
    parser.add_argument(
        "--step-index-matrix", type=Path, help="a two-polarisation matrix, for `imported_matrix` and `channels`"
    )
    parser.add_argument("--baseline", type=Path, help="the source directory of an earlier version, for `releases`")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs", help="default: docs")
    parser.add_argument("--first-seed", type=int, default=500, help="the first of the five fibers' seeds. Default: 500")
    parser.add_argument("--small", action="store_true", help="skip the `paper` preset and the largest size")
    parser.add_argument("--small-disk", type=Path, help="an empty directory on a disk of 20 to 200 MB, for `mishaps`")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(unknown)}")
    for path in (options.matrix, options.recording, options.step_index_matrix, options.baseline):
        if path and not path.exists():
            parser.error(f"file not found: {path}")
    required_options = {name: option for name, (option, _) in MEASURED_DATA.items()} | {"releases": "baseline"}
    unavailable = [name for name, option in required_options.items() if not getattr(options, option)]
    for name in set(unavailable) & set(options.sections):
        parser.error(f"`{name}` needs --{required_options[name].replace('_', '-')}")
    skipped = [*unavailable, *(LARGE_SECTIONS if options.small else ())]
    options.seeds = list(range(options.first_seed, options.first_seed + 5))
    options.out.mkdir(parents=True, exist_ok=True)

    for name in options.sections or [name for name in SECTIONS if name not in skipped]:
        blocks = getattr(importlib.import_module(SECTIONS[name]), f"run_{name}_benchmark")(options)
        source = MEASURED_DATA[name][1] if name in MEASURED_DATA else f"emulator, seeds from {options.first_seed}"
        blocks.append(f"`compare.py {name}`: {source}; {machine()}.")
        write_section(options.out, name, blocks)
        print("\n\n".join(blocks), flush=True)


if __name__ == "__main__":
    main()
