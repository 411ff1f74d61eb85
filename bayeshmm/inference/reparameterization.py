"""Changes of variables that make a posterior close to a standard normal, for NUTS.

Each includes its Jacobian, so the posterior is unchanged. `Reparameterization` handles group
effects and angles. `WhiteningTransform` is applied on top of it, and removes correlation and skew.
"""

import math

import numpy as np

from bayeshmm.inference.gradient import LogDensityFunction, estimate_precision
from bayeshmm.parameters import Circle, Parameters, compute_central_difference
from bayeshmm.trellis.compiling import Kernel, inline, input_array, kernel, output_array
from bayeshmm.types import Floats, Integers

_DIFFERENCE_STEP = 1e-4
# The weight of a winding is a normal density with this scale, divided by its wrapped sum. That sum
# is a Fourier series, whose omitted terms are below the rounding error.
_WINDING_SCALE = 1.5
_FREQUENCIES = np.arange(1, 6)
_AMPLITUDES = 2 * np.exp(-0.5 * (_WINDING_SCALE * _FREQUENCIES) ** 2)

# Beyond this many coordinates, multiplying by a dense matrix costs more than whitening saves.
MAX_WHITENED_COORDINATES = 400
# No whitened direction has a standard deviation above 2.
_MIN_PRECISION = 0.25
# Skew is measured where the density has dropped as much as a normal's at this z-score.
_SKEW_DISTANCE = 2.0
_SKEW_NEWTON_STEPS = 3
# The skew correction is z = s + skew * (hypot(s, width) - width), so dz/ds is within 1 +/- skew.
_SKEW_WIDTH = 2.5
_MAX_SKEW = 0.75


class Reparameterization:
    """Partial non-centering of group effects, and a proper density for the windings of angles.

    Non-centered effects z suit a sampler only while the data says little about each group. If it
    gives the effect sd * z a precision h, then z * sqrt(1 + h sd^2) has a scale of about 1 for any
    sd (Papaspiliopoulos, Roberts and Sköld 2007).

    The coordinate of an angle is periodic, so its density is improper. Weights that sum to 1 over
    the windings keep it near one of them, and leave the distribution of the angle unchanged.

    Attributes
    ----------
    log_density : LogDensityFunction
        The log density in the new coordinates.
    start : (P,) array
        `point` in the new coordinates.
    """

    def __init__(
        self, parameters: Parameters, log_density: LogDensityFunction, point: Floats
    ) -> None:
        self._effects, self._log_scales, self._angles = _find_coordinate_indices(parameters)
        self._original_log_density, self._point = log_density, point
        self._information = self._estimate_information()
        self.start = point.copy()
        self.start[self._effects] *= np.sqrt(1 + self._information)
        is_identity = not len(self._effects) and not len(self._angles)
        self.log_density = log_density if is_identity else self._compute_log_density

    def transform_points(self, points: Floats) -> Floats:
        """Map (..., P) `points` in the new coordinates to the unconstrained coordinates."""
        coordinates = points.copy()
        coordinates[..., self._effects] /= np.sqrt(self._compute_precision(points))
        return coordinates

    def _estimate_information(self) -> Floats:
        """Return h sd^2 for each effect, at the initial point."""
        information = np.zeros(len(self._effects))
        for log_scale in np.unique(self._log_scales):
            # Groups are nearly independent, so one difference serves all that share a scale.
            selected, shift = self._log_scales == log_scale, np.zeros(len(self._point))
            shift[self._effects[selected]] = _DIFFERENCE_STEP
            difference = compute_central_difference(
                lambda x: self._original_log_density(x)[1].copy(),
                self._point,
                shift,
                _DIFFERENCE_STEP,
            )
            precision = -difference.derivative[self._effects[selected]]
            information[selected] = np.fmax(precision - 1, 0.0)
        return information

    def _compute_precision(self, points: Floats) -> Floats:
        """Return 1 + h sd^2 for each effect."""
        offset = points[..., self._log_scales] - self._point[self._log_scales]
        return 1 + self._information * np.exp(2 * offset)

    @np.errstate(all="ignore")
    def _compute_log_density(self, point: Floats) -> tuple[float, Floats]:
        coordinates = self.transform_points(point)
        value, gradient = self._original_log_density(coordinates)
        gradient = gradient.copy()
        if len(self._effects):
            precision, effect_gradient = self._compute_precision(point), gradient[self._effects]
            value -= 0.5 * np.log(precision).sum()
            scale_terms = (1 - 1 / precision) * (effect_gradient * coordinates[self._effects] + 1)
            gradient[self._effects] = effect_gradient / np.sqrt(precision)
            gradient -= np.bincount(self._log_scales, scale_terms, len(point))
        if len(self._angles):
            offset = point[self._angles] - self._point[self._angles]
            phases = offset[:, None] * _FREQUENCIES
            wrapped_sum = 1 + np.cos(phases) @ _AMPLITUDES
            value -= (0.5 * (offset / _WINDING_SCALE) ** 2 + np.log(wrapped_sum)).sum()
            gradient[self._angles] += np.sin(phases) @ (_AMPLITUDES * _FREQUENCIES) / wrapped_sum
            gradient[self._angles] -= offset / _WINDING_SCALE**2
        return value, gradient


def _find_coordinate_indices(parameters: Parameters) -> tuple[Integers, Integers, Integers]:
    """Return the indices of the group effects, of each effect's log scale, and of the angles."""
    indices = {p.name: np.arange(s.start, s.stop) for p, s in parameters.iterate_slices()}
    effects, log_scales, angles = ([np.empty(0, dtype=np.int64)] for _ in range(3))
    for parameter in parameters.free:
        if isinstance(parameter.constraint, Circle):
            angles.append(indices[parameter.name])
        elif parameter.scale_name in indices:
            n_groups, n_terms = parameter.value.shape[-2:]
            scale_indices = indices[parameter.scale_name].reshape(-1, 1, n_terms)
            effects.append(indices[parameter.name])
            log_scales.append(scale_indices.repeat(n_groups, axis=1).ravel())
    return np.concatenate(effects), np.concatenate(log_scales), np.concatenate(angles)


class CenteringTransform:
    """Coordinates whose origin is the mode of a log density."""

    def __init__(self, log_density: LogDensityFunction, mode: Floats) -> None:
        self._log_density, self._mode = log_density, mode

    def transform_point(self, point: Floats) -> Floats:
        """Map a (P,) `point` in the new coordinates to the original ones."""
        return self._mode + point

    def compute_log_density(self, point: Floats) -> tuple[float, Floats]:
        """Return the log density and its gradient in the new coordinates, up to a constant."""
        return self._log_density(self.transform_point(point))


class WhiteningTransform(CenteringTransform):
    """Coordinates s of the point mode + L z(s), where L L' is the inverse Hessian at the mode.

    Each z is an increasing function of one s that corrects the skew along its axis. For example,
    the log probability of a rare transition has a long lower tail and a short upper one.
    """

    def __init__(self, log_density: LogDensityFunction, mode: Floats) -> None:
        super().__init__(log_density, mode)
        self._axes = np.ascontiguousarray(_compute_covariance_root(log_density, mode).T)
        self._skews = _estimate_skews(log_density, mode, self._axes)
        self._add_displacement = _build_displacement_kernel()
        self._pull_back_gradient = _build_gradient_kernel()

    def transform_point(self, point: Floats) -> Floats:
        original = self._mode.copy()
        self._add_displacement(point, self._skews, self._axes, original)
        return original

    def compute_log_density(self, point: Floats) -> tuple[float, Floats]:
        value, gradient = self._log_density(self.transform_point(point))
        gradient = self._axes.dot(gradient)
        return value + self._pull_back_gradient(point, self._skews, gradient), gradient


def _compute_covariance_root(log_density: LogDensityFunction, mode: Floats) -> Floats:
    """Return a square root of the covariance of the Laplace approximation at `mode`."""
    precision = estimate_precision(log_density, mode)
    scale = 1 / np.sqrt(np.maximum(np.diag(precision), _MIN_PRECISION))
    eigenvalues, eigenvectors = np.linalg.eigh(precision * scale * scale[:, None])
    # The symmetric root keeps each new axis close to an original one, so skews do not mix.
    root = (eigenvectors / np.sqrt(np.maximum(abs(eigenvalues), 1e-4))) @ eigenvectors.T
    root *= scale[:, None]
    relative_width = np.sqrt(_MIN_PRECISION * (root**2).sum(axis=0))
    return np.asarray(root / np.maximum(relative_width, 1.0))


def _estimate_skews(log_density: LogDensityFunction, mode: Floats, axes: Floats) -> Floats:
    """Return the skew coefficient along each row of `axes`, from the lengths of the two tails."""
    mode_value = log_density(mode)[0]

    def measure_tail(direction: Floats) -> float:
        """Solve for the distance at which the deviance residual equals `_SKEW_DISTANCE`."""
        distance = _SKEW_DISTANCE
        for _ in range(_SKEW_NEWTON_STEPS):
            value, gradient = log_density(mode + distance * direction)
            residual = np.sqrt(2 * (mode_value - value))
            step = (residual - _SKEW_DISTANCE) * residual / (gradient @ direction)
            distance = np.clip(distance + np.nan_to_num(step), distance / 2, distance * 2)
        return float(distance)

    upper, lower = (np.array([measure_tail(axis) for axis in sign * axes]) for sign in (1, -1))
    unit_offset = math.hypot(_SKEW_DISTANCE, _SKEW_WIDTH) - _SKEW_WIDTH
    skews = (upper - lower) / (upper + lower) * _SKEW_DISTANCE / unit_offset
    return np.asarray(np.clip(skews, -_MAX_SKEW, _MAX_SKEW))


@inline
def _apply_skew(s: float, skew: float) -> tuple[float, float, float]:
    """Return z(s) and its first two derivatives."""
    radius = math.sqrt(s * s + _SKEW_WIDTH**2)
    z = s + skew * (radius - _SKEW_WIDTH)
    return z, 1 + skew * s / radius, skew * _SKEW_WIDTH**2 / radius**3


@kernel(input_array(1), input_array(1), input_array(2), output_array(1))
def _build_displacement_kernel() -> Kernel[None]:
    def add_displacement(point: Floats, skews: Floats, axes: Floats, original: Floats) -> None:
        """Add z(point) @ axes to `original`."""
        for i in range(len(point)):
            z = _apply_skew(point[i], skews[i])[0]
            for j in range(len(point)):
                original[j] += z * axes[i, j]

    return add_displacement


@kernel(input_array(1), input_array(1), output_array(1))
def _build_gradient_kernel() -> Kernel[float]:
    def pull_back_gradient(point: Floats, skews: Floats, gradient: Floats) -> float:
        """Convert `gradient` from z to s in place, Jacobian included. Return the log Jacobian."""
        jacobian = (
            1.0  # each factor is at least 1/4, so `MAX_WHITENED_COORDINATES` cannot underflow
        )
        for i in range(len(point)):
            _, first, second = _apply_skew(point[i], skews[i])
            gradient[i] = gradient[i] * first + second / first
            jacobian *= first
        return math.log(jacobian)

    return pull_back_gradient
