"""The LP modes of a weakly guiding fiber with a step-index or a parabolic core, in one polarisation."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy import special
from scipy.optimize import elementwise

from drivers.types import Real


@dataclass(frozen=True)
class FiberModes:
    """The M guided modes of a step-index core with normalized frequency `v_number`."""

    FREQUENCY_EXPONENT: ClassVar[int] = 0  # far from cutoff, u² varies as this power of the optical frequency

    v_number: float
    order: NDArray[np.int_]  # (M,) azimuthal order l: l ≥ 0 stands for cos(lθ), and l < 0 for sin(|l|θ)
    u: Real  # (M,) transverse wavenumber in the core, times the core's radius

    def compute_profiles(self, y: Real, x: Real) -> Real:
        """Return the (M, G) unnormalised fields at G points (`y`, `x`) in core radii."""
        radii, index = np.unique(np.hypot(y, x).round(9), return_inverse=True)
        angles = np.abs(self.order)[:, None] * np.arctan2(y, x) - (self.order[:, None] < 0) * np.pi / 2
        # The cosine and the sine mode of a pair share their radial profile.
        _, first, pair = np.unique([np.abs(self.order), self.u], return_index=True, return_inverse=True, axis=1)
        radial = replace(self, order=self.order[first], u=self.u[first])._compute_radial_profiles(radii)
        return np.asarray(radial[pair.ravel()][:, index] * np.cos(angles))

    def _compute_radial_profiles(self, radii: Real) -> Real:
        """Return J_l(ur) inside the core and K_l(wr) outside, at the ascending `radii`."""
        order, u = np.abs(self.order)[:, None], self.u[:, None]
        w = np.sqrt(self.v_number**2 - u**2)
        core, cladding = radii[radii <= 1], radii[radii > 1]
        scaled_tail = special.kve(order, w * cladding) * np.exp(w * (1 - cladding))
        tail = _divide_with_limit(scaled_tail, special.kve(order, w), cladding ** -order.astype(float))
        return np.hstack([special.jv(order, u * core), special.jv(order, u) * tail])


class GradedIndexModes(FiberModes):
    """The Laguerre-Gauss modes of a parabolic core. Those of the group g = 2p + |l| + 1 have u² = 2Vg."""

    FREQUENCY_EXPONENT = 1

    def _compute_radial_profiles(self, radii: Real) -> Real:
        order, argument = np.abs(self.order)[:, None], self.v_number * radii**2
        degree = np.rint((self.u[:, None] ** 2 / (2 * self.v_number) - order - 1) / 2).astype(int)
        envelope = np.exp((special.xlogy(order, argument) - argument - special.gammaln(order + 1)) / 2)
        return np.asarray(envelope * special.eval_genlaguerre(degree, order, argument))


def _divide_with_limit(numerator: Real, denominator: Real, limit: Real) -> Real:
    """Return a ratio of Bessel functions K_l, or its `limit` for small arguments where a high order l overflows."""
    is_finite = np.isfinite(denominator)
    return np.where(is_finite, numerator / np.where(is_finite, denominator, 1), limit)


def solve_graded_modes(v_number: float) -> FiberModes:
    """Return all guided modes of a parabolic core: the groups g < V / 2, each of g modes."""
    groups = range(1, int(np.ceil(v_number / 2)))
    order, group = np.array([(order, group) for group in groups for order in range(1 - group, group, 2)]).T
    return GradedIndexModes(v_number, order, np.sqrt(2 * v_number * group))


def solve_modes(v_number: float) -> FiberModes:
    """Return the step-index modes: the roots of u J_{l-1}(u) K_l(w) + w K_{l-1}(w) J_l(u) = 0, where u² + w² = V².

    The root of LP_lm lies between its cutoff, a zero of J_{l-1}, and the next zero of J_l or V.
    """
    zero_count = int(v_number / np.pi) + 2
    brackets = []
    cutoffs = np.r_[1e-6, special.jn_zeros(1, zero_count - 1)]
    for order in range(int(v_number) + 1):
        zeros = special.jn_zeros(order, zero_count)
        brackets += [(order, low, high) for low, high in zip(cutoffs, zeros, strict=True) if low < v_number]
        cutoffs = zeros
    orders, low, high = np.array(brackets).T

    def compute_residual(u: Real, order: Real) -> Real:
        w = np.sqrt(v_number**2 - u**2)
        ratio = _divide_with_limit(special.kve(order - 1, w), special.kve(order, w), w / np.maximum(2 * order - 2, 1))
        return np.asarray(u * special.jv(order - 1, u) + w * ratio * special.jv(order, u))

    high = np.minimum(high, v_number * (1 - 1e-6))
    roots = elementwise.find_root(compute_residual, (low, high), args=(orders,))
    u = np.where(roots.success, roots.x, high)  # a mode within rounding of its cutoff has no sign change
    is_degenerate = orders > 0
    return FiberModes(v_number, np.r_[orders, -orders[is_degenerate]].astype(int), np.r_[u, u[is_degenerate]])
