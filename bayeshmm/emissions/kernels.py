"""Numba kernels for log densities and sufficient statistics, in SIMD rows.

Each function builds a kernel for a row length that is a compile-time constant.
"""

import math

from numba import types

from bayeshmm.trellis.compiling import Kernel, input_array, kernel, output_array
from bayeshmm.trellis.elementary import exp
from bayeshmm.trellis.rows import (
    SCALED,
    add_rows,
    copy_entries,
    fill_row,
    get_pointer,
    load_row,
    make_row,
    max_entry,
    multiply_rows,
    store_row,
    sum_entries,
)
from bayeshmm.types import Floats, Integers

# Products of smaller weights are subnormal numbers, which are slow and change no sum.
_MIN_WEIGHT = 1e-150
_MIN_LOG_WEIGHT = math.log(_MIN_WEIGHT)
# Kernels that make several passes take this many steps at a time.
_CACHED_STEPS = 32
# The correlated density is vectorized across this many steps, and its moments across this many
# coordinates.
STEP_LANES, COORDINATE_LANES = 16, 8
# Correlated moments are summed over this many steps at a time, which fit in the L1 cache.
CHUNK_STEPS = 48


@kernel(input_array(2), input_array(4), output_array(3))
def build_normal_density_kernel(n: int) -> Kernel[None]:
    """Write the log density of independent Normal `y` (T, C) to `out` (B, T, U), skipping NaN.

    `coefficients` (B, C, 3, U) holds -mu, 1 / (sqrt(2) sigma) and the log density at the mode.
    """

    def run_kernel(y: Floats, coefficients: Floats, out: Floats) -> None:
        zeros = make_row(n, SCALED)
        n_steps, width = y.shape
        for b in range(len(coefficients)):
            for t in range(n_steps):
                total = zeros
                for d in range(width):
                    if not math.isnan(y[t, d]):
                        offset = (b * width + d) * 3 * n
                        deviation = add_rows(
                            fill_row(zeros, y[t, d]), load_row(zeros, coefficients, offset)
                        )
                        z = multiply_rows(deviation, load_row(zeros, coefficients, offset + n))
                        log_peak = load_row(zeros, coefficients, offset + 2 * n)
                        total = add_rows(
                            total, add_rows(log_peak, multiply_rows(z, multiply_rows(z, -1.0)))
                        )
                store_row(total, out, (b * n_steps + t) * n)

    return run_kernel


def get_lane_count(n: int) -> int:
    """Return the largest power of two up to `n` and 16. Other row lengths spill SIMD registers."""
    return min(1 << n.bit_length() - 1, 16)


@kernel(input_array(2), input_array(3), input_array(3), output_array(4))
def build_normal_moments_kernel(n: int) -> Kernel[None]:
    """Add to `out` (B, C, 3, W) the weighted sums of powers 0, 1 and 2 of `y` - `center` (B, C, U).

    Moments about each density's mean stay accurate however far apart the means are. W is U rounded
    up to a multiple of `get_lane_count(U)`. The last row ends at U, so it may repeat densities.
    """
    lanes = get_lane_count(n)

    def run_kernel(y: Floats, center: Floats, weights: Floats, out: Floats) -> None:
        zeros = make_row(lanes, SCALED)
        n_steps, width = y.shape
        padded = out.shape[3]
        for b in range(len(center)):
            for start in range(0, n_steps, _CACHED_STEPS):
                for lane_start in range(0, n, lanes):
                    density = min(lane_start, n - lanes)
                    for d in range(width):
                        shift = multiply_rows(
                            load_row(zeros, center, (b * width + d) * n + density), -1.0
                        )
                        total, first, second = zeros, zeros, zeros
                        for t in range(start, min(start + _CACHED_STEPS, n_steps)):
                            if not math.isnan(y[t, d]):
                                weight = load_row(zeros, weights, (b * n_steps + t) * n + density)
                                deviation = add_rows(fill_row(zeros, y[t, d]), shift)
                                term = multiply_rows(weight, deviation)
                                total, first = add_rows(total, weight), add_rows(first, term)
                                second = add_rows(second, multiply_rows(term, deviation))
                        offset = (b * width + d) * 3 * padded + lane_start
                        store_row(add_rows(load_row(zeros, out, offset), total), out, offset)
                        store_row(
                            add_rows(load_row(zeros, out, offset + padded), first),
                            out,
                            offset + padded,
                        )
                        offset += 2 * padded
                        store_row(add_rows(load_row(zeros, out, offset), second), out, offset)

    return run_kernel


@kernel(input_array(2), input_array(1), input_array(3), output_array(3))
def build_linear_density_kernel(n: int) -> Kernel[None]:
    """Write `base` (T,) + `features` (T, F) @ `coefficients` (B, F + 1, U) to `out` (B, T, U).

    The last row of `coefficients` is 0. It is used where a feature is 0, so that 0 * -inf is 0.
    """

    def run_kernel(features: Floats, base: Floats, coefficients: Floats, out: Floats) -> None:
        template = make_row(n, SCALED)
        n_steps, width = features.shape
        for b in range(len(coefficients)):
            for t in range(n_steps):
                total = fill_row(template, base[t])
                for f in range(width):
                    x = features[t, f]
                    row = b * (width + 1) + width - (width - f) * (x != 0)
                    total = add_rows(
                        total, multiply_rows(load_row(template, coefficients, row * n), x)
                    )
                store_row(total, out, (b * n_steps + t) * n)

    return run_kernel


@kernel(input_array(2), input_array(3), output_array(3))
def build_linear_sums_kernel(n: int) -> Kernel[None]:
    """Add to `out` (B, F, U) the sums of `features` (T, F), weighted by `weights` (B, T, U)."""

    def run_kernel(features: Floats, weights: Floats, out: Floats) -> None:
        template = make_row(n, SCALED)
        n_steps, width = features.shape
        for b in range(len(weights)):
            for t in range(n_steps):
                weight = load_row(template, weights, (b * n_steps + t) * n)
                for f in range(width):
                    offset = (b * width + f) * n
                    store_row(
                        add_rows(
                            load_row(template, out, offset), multiply_rows(weight, features[t, f])
                        ),
                        out,
                        offset,
                    )

    return run_kernel


@kernel(input_array(1, types.int64), input_array(3), output_array(3))
def build_lookup_kernel(n: int) -> Kernel[None]:
    """Write row `codes[t] + 1` of `coefficients` (B, M + 1, U) to `out` (B, T, U)."""

    def run_kernel(codes: Integers, coefficients: Floats, out: Floats) -> None:
        template = make_row(n, SCALED)
        for b in range(len(coefficients)):
            for t in range(len(codes)):
                row = load_row(
                    template, coefficients, (b * coefficients.shape[1] + codes[t] + 1) * n
                )
                store_row(row, out, (b * len(codes) + t) * n)

    return run_kernel


@kernel(input_array(1, types.int64), input_array(3), output_array(3))
def build_symbol_count_kernel(n: int) -> Kernel[None]:
    """Add each step's `weights` (B, T, U) to row `codes[t] + 1` of `out` (B, M + 1, U)."""

    def run_kernel(codes: Integers, weights: Floats, out: Floats) -> None:
        template = make_row(n, SCALED)
        for b in range(len(weights)):
            for t in range(len(codes)):
                offset = (b * out.shape[1] + codes[t] + 1) * n
                weight = load_row(template, weights, (b * len(codes) + t) * n)
                store_row(add_rows(load_row(template, out, offset), weight), out, offset)

    return run_kernel


@kernel(output_array(4), input_array(3), output_array(3), output_array(3))
def build_mixture_kernel(m: int) -> Kernel[None]:
    """Replace the components' log densities `terms` (B, T, K, M) by their responsibilities.

    Given `log_weights` (B, K, M), the mixture's log density is `maxima` + log(`sums`), (B, T, K).
    """

    def run_kernel(terms: Floats, log_weights: Floats, maxima: Floats, sums: Floats) -> None:
        template = make_row(m, SCALED)
        n_draws, n_steps, n_states = maxima.shape
        for b in range(n_draws):
            for start in range(0, n_steps, _CACHED_STEPS):
                stop = min(start + _CACHED_STEPS, n_steps)
                for t in range(start, stop):
                    for k in range(n_states):
                        offset = ((b * n_steps + t) * n_states + k) * m
                        weights = load_row(template, log_weights, (b * n_states + k) * m)
                        row = add_rows(load_row(template, terms, offset), weights)
                        maximum = maxima[b, t, k] = max_entry(row)
                        shift = -maximum if maximum > -math.inf else 0.0
                        store_row(add_rows(row, fill_row(template, shift)), terms, offset)
                flat = get_pointer(terms, (b * n_steps + start) * n_states * m)
                for i in range((stop - start) * n_states * m):
                    flat[i] = (
                        exp(flat[i]) if flat[i] > _MIN_LOG_WEIGHT or flat[i] != flat[i] else 0.0
                    )
                for t in range(start, stop):
                    for k in range(n_states):
                        offset = ((b * n_steps + t) * n_states + k) * m
                        row = load_row(template, terms, offset)
                        total = sums[b, t, k] = max(sum_entries(row), 1.0)
                        store_row(multiply_rows(row, 1 / total), terms, offset)

    return run_kernel


@kernel(input_array(4), input_array(3), output_array(3), output_array(3))
def build_component_weight_kernel(m: int) -> Kernel[None]:
    """Write `responsibilities` (B, T, K, M) times `weights` (B, T, K) to `out`.

    Their totals over the steps are added to `sums` (B, K, M).
    """

    def run_kernel(responsibilities: Floats, weights: Floats, out: Floats, sums: Floats) -> None:
        template = make_row(m, SCALED)
        n_draws, n_steps, n_states = weights.shape
        for b in range(n_draws):
            for t in range(n_steps):
                for k in range(n_states):
                    offset, sum_offset = (
                        ((b * n_steps + t) * n_states + k) * m,
                        (b * n_states + k) * m,
                    )
                    weight = weights[b, t, k] if weights[b, t, k] > _MIN_WEIGHT else 0.0
                    row = multiply_rows(load_row(template, responsibilities, offset), weight)
                    store_row(row, out, offset)
                    store_row(add_rows(load_row(template, sums, sum_offset), row), sums, sum_offset)

    return run_kernel


# Correlated Normal coordinates, for any U and C


@kernel(
    input_array(3), input_array(3), input_array(4), input_array(2), output_array(2), output_array(3)
)
def build_correlated_density_kernel() -> Kernel[None]:
    """Write `log_peak` (B, U) - |`whitening` (y - `mu`)|^2 / 2 to `out` (B, T, U).

    `y` is (blocks, C, STEP_LANES), `whitening` (B, U, C, C) is lower triangular, and `deviations`
    (C, STEP_LANES) is a work array.
    """

    def run_kernel(
        y: Floats, mu: Floats, whitening: Floats, log_peak: Floats, deviations: Floats, out: Floats
    ) -> None:
        zeros = make_row(STEP_LANES, SCALED)
        n_draws, n_steps, n_densities = out.shape
        width = y.shape[1]
        for b in range(n_draws):
            for block in range(len(y)):
                for u in range(n_densities):
                    for d in range(width):
                        row = load_row(zeros, y, (block * width + d) * STEP_LANES)
                        store_row(
                            add_rows(row, fill_row(zeros, -mu[b, u, d])), deviations, d * STEP_LANES
                        )
                    total = zeros
                    if width % 2:
                        first = multiply_rows(load_row(zeros, deviations, 0), whitening[b, u, 0, 0])
                        total = multiply_rows(first, first)
                    # Two rows at a time share their loads.
                    for i in range(width % 2, width, 2):
                        first, second = zeros, zeros
                        for j in range(i + 2):
                            deviation = load_row(zeros, deviations, j * STEP_LANES)
                            first = add_rows(first, multiply_rows(deviation, whitening[b, u, i, j]))
                            second = add_rows(
                                second, multiply_rows(deviation, whitening[b, u, i + 1, j])
                            )
                        total = add_rows(
                            add_rows(total, multiply_rows(first, first)),
                            multiply_rows(second, second),
                        )
                    values = copy_entries(
                        add_rows(fill_row(zeros, log_peak[b, u]), multiply_rows(total, -0.5))
                    )
                    for t in range(min(STEP_LANES, n_steps - block * STEP_LANES)):
                        out[b, block * STEP_LANES + t, u] = values[t]

    return run_kernel


@kernel(
    input_array(2),
    input_array(3),
    input_array(3),
    output_array(2),
    output_array(2),
    output_array(4),
)
def build_correlated_moments_kernel(width: int) -> Kernel[None]:
    """Add to the lower triangles of `out` (B, U, W, W) the weighted products of `y` - `center`.

    `y` (T, W) and `center` (B, U, W) are padded to W, which is `width` rounded up to a multiple of
    COORDINATE_LANES. `deviations` and `weighted` (CHUNK_STEPS, W) are work arrays.
    """
    padded = -(-width // COORDINATE_LANES) * COORDINATE_LANES

    def run_kernel(
        y: Floats,
        center: Floats,
        weights: Floats,
        deviations: Floats,
        weighted: Floats,
        out: Floats,
    ) -> None:
        template, full_row = make_row(COORDINATE_LANES, SCALED), make_row(padded, SCALED)
        n_draws, n_steps, n_densities = weights.shape
        for b in range(n_draws):
            for start in range(0, n_steps, CHUNK_STEPS):
                for u in range(n_densities):
                    shift = multiply_rows(
                        load_row(full_row, center, (b * n_densities + u) * padded), -1.0
                    )
                    n = 0
                    for t in range(start, min(start + CHUNK_STEPS, n_steps)):
                        is_weighted = weights[b, t, u] > _MIN_WEIGHT
                        deviation = add_rows(load_row(full_row, y, t * padded), shift)
                        store_row(deviation, deviations, n * padded)
                        store_row(
                            multiply_rows(deviation, weights[b, t, u] if is_weighted else 0.0),
                            weighted,
                            n * padded,
                        )
                        n += is_weighted
                    for i in range(0, width if n else 0, 4):
                        for j in range(0, i + 4, COORDINATE_LANES):
                            offset = ((b * n_densities + u) * padded + i) * padded + j
                            s0, s1 = (
                                load_row(template, out, offset),
                                load_row(template, out, offset + padded),
                            )
                            s2 = load_row(template, out, offset + 2 * padded)
                            s3 = load_row(template, out, offset + 3 * padded)
                            for t in range(n):
                                row = load_row(template, deviations, t * padded + j)
                                s0 = add_rows(s0, multiply_rows(row, weighted[t, i]))
                                s1 = add_rows(s1, multiply_rows(row, weighted[t, i + 1]))
                                s2 = add_rows(s2, multiply_rows(row, weighted[t, i + 2]))
                                s3 = add_rows(s3, multiply_rows(row, weighted[t, i + 3]))
                            store_row(s0, out, offset)
                            store_row(s1, out, offset + padded)
                            store_row(s2, out, offset + 2 * padded)
                            store_row(s3, out, offset + 3 * padded)

    return run_kernel
