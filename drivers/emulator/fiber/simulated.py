"""A simulated bent fiber between an SLM and a camera.

Light enters in one polarisation. Each half of the fiber couples the M modes, and then rotates the polarisation of each
mode by its own Jones matrix. The whole is unitary only over both polarisations together, as a real fiber is.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.random import Generator
from scipy import constants, special

from drivers.emulator.fiber.base import Analyser, EmulatedFiber, Scene
from drivers.emulator.fiber.facet import FacetModes, ModeBlock, apply_phases, diagonalize_blocks
from drivers.emulator.fiber.modes import FiberModes, solve_graded_modes, solve_modes
from drivers.emulator.fiber.relay import CameraRelay, compute_launch_matrix, create_centered_grid
from drivers.emulator.settings import MAX_BEND, EmulatorSettings, FiberSettings
from drivers.types import Complex, Real

MAX_DROPPED_SPECTRAL_POWER = 5e-4  # fraction of the light in the spectral components that are not propagated
MAX_BATCH_SIZE = 32  # scenes in one matrix product
CORE_INDEX = 1.46
STRESS_OPTIC_FACTOR = 0.77  # stress in bent silica cancels part of the geometric change of path
UNIT_BEND_PHASE_RAD = 1.616  # phase at the core's edge for bend 1, where the speckle correlation jinc² is 1/2


class SimulatedFiber(EmulatedFiber):
    """A fiber that propagates LP modes. `bend` is a kink at its midpoint, which tilts the wavefront."""

    bend_range = (-MAX_BEND, MAX_BEND)

    def __init__(self, settings: EmulatorSettings, rng: Generator) -> None:
        fiber = settings.fiber
        self._analyser = Analyser(settings.camera, 2 if fiber.polarisation_mixing else 1)
        height, width = settings.camera.frame_shape
        self.image_count = self._analyser.image_count
        self.input_shape, self.frame_shape = settings.slm.input_shape, (height, width * self.image_count)
        self.modes = (solve_modes if fiber.profile == "step" else solve_graded_modes)(fiber.v_number)

        # The grid resolves 1.6 times the NA, and extends far enough into the cladding for the modes' tails.
        step_um = fiber.wavelength_um / (3.2 * fiber.na)
        grid_radius_um = fiber.core_um / 2 + 5 * step_um
        facet_um = create_centered_grid(2 * int(np.ceil(grid_radius_um / step_um))) * step_um
        self._facet = FacetModes(self.modes, 2 * facet_um / fiber.core_um, 2 * grid_radius_um / fiber.core_um)
        mode_count, self._position_blocks = len(self.modes.u), self._facet.compute_position_blocks()
        self._facet.reduce_precision()
        self._halves = _compute_propagators(fiber, self.modes, self._position_blocks, rng)
        # Phases of variance (t/τ)² between the halves leave a speckle correlation of exp(-(t/τ)²).
        frames_to_drift = (fiber.drift_time_s or np.inf) / max(settings.camera.frame_s, 1e-12)
        self._drift_per_frame = rng.standard_normal(mode_count) / frames_to_drift
        first, second = (_sample_jones_matrices(mode_count, fiber.polarisation_mixing, rng) for _ in range(2))
        spectral_weights = _decompose_spectrum(fiber, self.modes, settings.launch.linewidth_ghz)
        self._midpoint_factors, self._output_jones = spectral_weights[:, None] * first[:, 0], second

        self._launch = [compute_launch_matrix(settings, axis, facet_um) for axis in (0, 1)]
        self._camera = [CameraRelay(settings, axis, facet_um) for axis in (0, 1)]
        self._tilt_phase_per_deg = (2 * np.pi * np.radians(1) / fiber.wavelength_um * facet_um).astype(np.float32)
        macropixel_fields = [a.reshape(len(a), -1, settings.slm.macro_px).sum(2) for a in self._launch]
        coupled_power = self._facet.compute_coupled_power(*macropixel_fields)  # the mean over random masks
        outputs = self._propagate_from_midpoint(rng.standard_normal((mode_count, 64)).astype(np.complex64).T)
        coupled_power *= self._analyser.compute_transmission(np.moveaxis(outputs, 0, -1))
        self._scale = float(np.pi * (fiber.core_um / 2 / step_um) ** 2 / max(coupled_power, 1e-30))

    def compute_intensities(self, scenes: Sequence[Scene]) -> Real:
        squares = (np.square(fields.view(np.float32)).sum(0) for fields in self._iter_object_fields(scenes))
        return np.stack([self._average_over_pixels(pairs[:, ::2] + pairs[:, 1::2]) for pairs in squares]).clip(min=0)

    def compute_channels(self, scenes: Sequence[Scene]) -> Complex:
        average = self._average_over_pixels
        return np.stack(
            [average(fields.real) + 1j * average(fields.imag) for fields in self._iter_object_fields(scenes)]
        )

    @cached_property
    def _position_eigenbasis(self) -> tuple[Real, list[ModeBlock]]:
        """The eigenvalues and eigenvectors of the transverse position. A kink only delays each eigenvector."""
        return diagonalize_blocks(self._position_blocks, len(self.modes.u))

    def _propagate(self, scenes: Sequence[Scene]) -> Complex:
        """Return the (B, spectral components, polarisations, G, G) fields on the output facet."""
        pointing_deg = np.array([scene.jitter.pointing_deg for scene in scenes], np.float32)
        tilts = np.exp(1j * pointing_deg[..., None] * self._tilt_phase_per_deg)
        facets = self._launch[0] @ np.stack([scene.slm_field for scene in scenes]) @ self._launch[1].T
        amplitudes: Complex = (
            self._facet.project_fields(facets * tilts[:, 0, :, None] * tilts[:, 1, None]) @ self._halves[0]
        )
        if bend := self.bend:
            positions, eigenvectors = self._position_eigenbasis
            amplitudes = apply_phases(amplitudes, UNIT_BEND_PHASE_RAD * bend * positions, eigenvectors)
        drift = np.exp(1j * np.outer([scene.frame_index for scene in scenes], self._drift_per_frame))
        outputs = self._propagate_from_midpoint(amplitudes * drift.astype(np.complex64))
        return self._facet.expand_amplitudes(outputs * self._scale**0.5)

    def _propagate_from_midpoint(self, amplitudes: Complex) -> Complex:
        """Return the (B, spectral components, polarisations, M) output of the first half's (B, M) `amplitudes`."""
        split = self._midpoint_factors * amplitudes[:, None, None]
        coupled = (split.reshape(-1, split.shape[-1]) @ self._halves[1]).reshape(split.shape)
        return np.asarray((self._output_jones * coupled[:, :, None]).sum(3))

    def _iter_object_fields(self, scenes: Sequence[Scene]) -> Iterator[Complex]:
        """Yield each scene's (S, F, images · F) channels behind the analyser, in the camera's object plane."""
        for start in range(0, len(scenes), MAX_BATCH_SIZE):
            batch = scenes[start : start + MAX_BATCH_SIZE]
            for scene, facets in zip(batch, self._propagate(batch), strict=True):
                shifts = zip(self._camera, scene.jitter.image_px, strict=True)
                rows, columns = (relay.compute_propagator(shift_px) for relay, shift_px in shifts)
                yield rows @ self._analyser.filter_fields(facets @ columns.T)

    def _average_over_pixels(self, values: Real) -> Real:
        """Return the (..., H, W) means over each camera pixel of (..., F, images · F) `values`."""
        rows, columns = (relay.intensity_weights for relay in self._camera)
        images = (rows @ values).reshape(-1, columns.shape[1]) @ columns.T
        return np.asarray(images.reshape(*values.shape[:-2], *self.frame_shape))


def _sample_jones_matrices(mode_count: int, mixing: float, rng: Generator) -> Complex:
    """Return (2, 2, M) unitary matrices that are uniformly random at a `mixing` of 1, or (1, 1, M) ones at 0."""
    if not mixing:
        return np.ones((1, 1, mode_count), np.complex64)
    scalar, *vector = rng.standard_normal((4, mode_count))
    length = np.linalg.norm(vector, axis=0)
    angle = mixing * np.arctan2(length, scalar)
    x, y, z = np.array(vector) * np.sin(angle) / length
    return np.array([[np.cos(angle) + 1j * z, y + 1j * x], [1j * x - y, np.cos(angle) - 1j * z]], np.complex64)


def compute_group_delays_s(fiber: FiberSettings, modes: FiberModes) -> Real:
    """Return the (M,) delays L dβ/dω, relative to light along the axis, without material dispersion."""
    sine_squared = (modes.u * fiber.wavelength_um / (np.pi * fiber.core_um * CORE_INDEX)) ** 2
    relative = (1 - modes.FREQUENCY_EXPONENT * sine_squared / 2) / np.sqrt(1 - sine_squared) - 1
    return np.asarray(relative * fiber.length_m * CORE_INDEX / constants.c)


def _decompose_spectrum(fiber: FiberSettings, modes: FiberModes, linewidth_ghz: float) -> Real:
    """Return the (L, M) mode weights of the mutually incoherent components of a Gaussian line, the strongest first.

    They are the leading eigenvectors of the modes' coherence exp(-(σ Δτ)² / 2), with σ the line's standard deviation in
    angular frequency, and Δτ the difference of two group delays.
    """
    if not linewidth_ghz:
        return np.ones((1, len(modes.u)), np.float32)
    phases = compute_group_delays_s(fiber, modes) * 2e9 * np.pi * linewidth_ghz / np.sqrt(8 * np.log(2))
    # Gauss-Hermite quadrature factorises the coherence, which avoids an M × M eigenproblem.
    nodes, weights = special.roots_hermitenorm(12 + int(np.ptp(phases) ** 2))
    factor = np.sqrt(weights / weights.sum())[:, None] * np.exp(1j * nodes[:, None] * (phases - phases.mean()))
    _, values, vectors = np.linalg.svd(factor.real + factor.imag, full_matrices=False)
    is_kept = np.cumsum(values[::-1] ** 2)[::-1] > MAX_DROPPED_SPECTRAL_POWER * len(phases)
    return np.asarray(values[is_kept, None] * vectors[is_kept], np.float32)


def _compute_propagators(
    fiber: FiberSettings, modes: FiberModes, position_blocks: list[ModeBlock], rng: Generator
) -> list[Complex]:
    """Return the (M, M) unitary matrices that take rows of amplitudes through each half of the fiber.

    A half consists of arcs of random length and orientation. An arc of radius ρ and length L propagates by exp(iHL),
    with H = diag(β) + n k ξ ⟨m|x|m'⟩ / ρ.
    """
    k = 2 * np.pi * CORE_INDEX / fiber.wavelength_um
    beta = np.sqrt(k**2 - (2 * modes.u / fiber.core_um) ** 2) - k
    coupling = k * STRESS_OPTIC_FACTOR * fiber.core_um / 2 * 1e-6 / (fiber.bend_radius_m or np.inf)
    blocks = [ModeBlock(index, np.diag(beta[index]) + coupling * position) for index, position in position_blocks]
    wavenumbers, arc_modes = diagonalize_blocks(blocks, len(beta))
    partner = ((modes.order[:, None] == -modes.order) & (modes.u[:, None] == modes.u)).argmax(1)

    def rotate_modes(rows: Complex, angle: float) -> Complex:
        cosine, sine = (function(modes.order * angle).astype(np.float32) for function in (np.cos, np.sin))
        return np.asarray(rows * cosine + rows.take(partner, 1) * sine)

    halves = [np.eye(len(beta), dtype=np.complex64) for _ in range(2)]
    # The length varies by 1% between seeds.
    length_fractions = rng.dirichlet(np.full(fiber.bends, 4.0)) * rng.uniform(0.99, 1.01)
    for arc, fraction in enumerate(length_fractions):
        angle, phases = rng.uniform(0, 2 * np.pi), wavenumbers * fraction * fiber.length_m * 1e6
        for rows in np.array_split(halves[2 * arc // fiber.bends], -(-len(beta) // 512)):
            rows[:] = rotate_modes(apply_phases(rotate_modes(rows, angle), phases, arc_modes), -angle)
    return halves
