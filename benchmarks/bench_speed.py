"""FiberPilot's overhead per mask on a full-size SLM panel, and the cost of bench faults in frames and fidelity."""

import logging
import os
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
from pages import format_ranges, format_table
from slmsuite.hardware.slms.slm import SLM

from app.config.schema import Config
from app.files.runs.manifest import CalibrationStep
from app.files.runs.store import Run
from app.lab import Lab
from app.procedures.acquisition.recorder import FrameRecorder
from app.procedures.events import Monitor
from drivers.bench.base import BenchTuning
from drivers.bench.device_bench import DeviceBench
from drivers.slm.factory import open_slm
from drivers.slm.panel.renderer import MaskRenderer
from drivers.slm.panel.settings import PanelSettings
from drivers.slm.settings import ScreenSettings

PANEL_SHAPE, MASK_COUNT = (1200, 1920), 300
CORRECTED = {"grating_px": (0, 8), "grey_2pi": 218}
PANELS = {  # (input shape, panel settings, modulation)
    "phases alone": ((50, 50), {}, "phase"),
    "grating, map and curve": ((50, 50), CORRECTED, "phase"),
    "the same, on every pixel": ((50, 80), CORRECTED, "phase"),
    "amplitudes by depth": ((50, 50), CORRECTED, "amplitude"),
    "10 bits in colour": ((50, 50), {"grating_px": (0, 8), "packing": "santec"}, "phase"),
    "10 bits, on every pixel": ((50, 80), {"grating_px": (0, 8), "packing": "santec"}, "phase"),
}
FAULTS = {
    "none": {},
    "stroke 20% short": {"slm": {"stroke": 0.8}},
    "stroke doubled": {"slm": {"stroke": 2}},
    "camera one frame late": {"camera": {"late_frames": 1}},
    "SLM not settled": {"slm": {"response_s": 0.05}},
    "exposure ten times too long": {"camera": {"exposure_s": 0.08}},
}


class ZeroLatencyCamera:
    full_scale, exposure_s = 4095, None
    frame = np.random.default_rng(0).integers(4096, size=(256, 256), dtype=np.uint16)

    def grab_frame(self):
        return self.frame.copy()


class HeadlessSlmsuiteSLM(SLM):
    """slmsuite's conversion from phase to grey level, with no display."""

    def __init__(self, bits, flatness):
        super().__init__(PANEL_SHAPE[::-1], bits, wav_um=0.85, wav_design_um=1)
        self.source["phase"] = flatness

    def _set_phase_hw(self, display):
        pass

    def close(self):
        pass


def time_per_mask_ms(function):
    start_time = time.perf_counter()
    function()
    return f"{1000 * (time.perf_counter() - start_time) / MASK_COUNT:.2f}"


def measure_panel_overhead(slm, input_shape, panel_settings, modulation):
    rng = np.random.default_rng(0)
    flatness = rng.uniform(0, 2 * np.pi, PANEL_SHAPE) if panel_settings else None
    panel, _ = PanelSettings(shape=PANEL_SHAPE, **panel_settings).build_panel(input_shape, modulation, None, Path())
    masks = rng.uniform(0, panel.max_mask_value, (MASK_COUNT, *input_shape)).astype(np.float32)
    renderer, reference_slm, phases = (
        MaskRenderer(panel, input_shape, flatness),
        HeadlessSlmsuiteSLM(panel.bits, flatness),
        rng.uniform(0, 6, PANEL_SHAPE),
    )
    bench = DeviceBench(slm, ZeroLatencyCamera(), panel, input_shape, BenchTuning(), flatness=flatness)
    with tempfile.TemporaryDirectory() as directory, Run.open_locked(Path(directory), seed_if_new=0) as run:
        recorder = FrameRecorder(bench, run, run.begin_step(CalibrationStep, Config()), Monitor())
        return {
            "rendering, ms": time_per_mask_ms(lambda: [renderer.render_mask(mask) for mask in masks]),
            "all, ms": time_per_mask_ms(
                lambda: [None for _ in recorder.record_blocks("", "probe", np.arange(MASK_COUNT), masks)]
            ),
            "slmsuite's rendering, ms": time_per_mask_ms(
                lambda: [reference_slm.set_phase(phases, bool(panel_settings), False) for _ in masks]
            ),
        }


def run_overhead_benchmark(options):
    logging.disable(logging.INFO)
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from tests.support.virtual_desktop import virtual_desktop

    with (
        virtual_desktop(PANEL_SHAPE) as desktop,
        mock.patch.dict(os.environ, desktop.env),
        closing(open_slm(ScreenSettings(driver="screen"), PANEL_SHAPE, Path())) as slm,
    ):
        return [format_table([{"panel": name} | measure_panel_overhead(slm, *case) for name, case in PANELS.items()])]


def run_with_fault(fault, seed, run_check):
    with tempfile.TemporaryDirectory() as run, Lab(Config(bench={"driver": "emulator", "seed": seed} | fault)) as lab:
        row = {"check's frames": f"{lab.check(apply=True).frames}"} if run_check else {}
        row["frames"] = lab.calibrate(run).frames
        return row | {"digits": lab.control(run, "digits:30", rounds=1).measured_correlation}


def run_faults_benchmark(options):
    rows = [
        {"fault": name, "preparation": "check --apply" if run_check else "nothing"}
        | format_ranges([run_with_fault(fault, seed, run_check) for seed in options.seeds[:3]])
        for name, fault in FAULTS.items()
        for run_check in (True, False)
    ]
    return [format_table(rows)]
