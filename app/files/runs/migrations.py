"""What older run formats lack, and the values that replace it. Stored files are upgraded in memory only.

The format numbers are those of docs/run-directories.md. These differences need no replacement value:

- Formats 1 to 3 may lack history.h5, speckle.h5, predicted-NNN.h5 and `core` in targets.h5. Readers treat them as
  optional, which the files of a killed step also are.
- Formats 1 to 6 have no checksums.
- Formats 1 to 8 have no step.json. `RunIndex` reads their steps from the manifest. The next write adds the files.
- Formats 1 to 8 have no validations, so `validity` uses the stored fiber states. A hold's `uptime` is None in them.
- Formats 1 to 10 store frames and masks uncompressed. HDF5 returns the same arrays from both.
- A manifest field that was added later has a default that means "absent": None, empty or neutral.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FORMAT_1_MODEL = "field"  # format 1 had no other Model, and stored no `model` in steps or results
# Formats 1 to 9 emulated a scalar fiber, with none of these effects.
FORMAT_9_EMULATOR: dict[str, Any] = {
    "bench.fiber.polarisation_mixing": 0,
    "bench.launch.linewidth_ghz": 0,
    "bench.launch.pointing_jitter_deg": 0,
    "bench.slm.crosstalk": 0,
    "bench.slm.flicker": 0,
    "bench.camera.defocus_um": 0,
    "bench.camera.jitter_px": 0,
    "bench.camera.fringes": 0,
}
FRAME_BLOCK_DEFAULTS = {"dropped": 0}  # formats 1 and 2 did not count stale frames


def upgrade_model_weights(weights: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Return the `weights` of a `model` file, with an empty array for each that an older field VAE lacks."""
    if "basis.functions" not in weights or "matrix" not in weights:
        return weights
    doubt = weights["matrix"][..., :0]  # format 1 had no uncertainty factor
    slopes = weights["matrix"][:, None][:, :0]  # formats 1 to 3 had no drift terms
    latent_std = np.zeros(8, np.float32)  # formats 1 to 9 stored no spread of the eight variables of z
    return {"doubt": doubt, "slopes": slopes, "latent_std": latent_std} | weights


def upgrade_emulator_settings(bench: dict[str, Any]) -> dict[str, Any]:
    """Return the config values that reproduce the emulator of a step's stored `bench` section, by dotted key.

    They are the keys that it lacks, because an earlier version did not emulate those effects.
    """
    if bench.get("driver") != "emulator" or "polarisation_mixing" in bench.get("fiber", {}):
        return {}
    has_polariser = bench.get("camera", {}).get("polariser", True)
    return FORMAT_9_EMULATOR | ({} if has_polariser else {"bench.camera.polariser": "phase-screen"})
