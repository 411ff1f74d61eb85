"""The JAX recursions, on JAX's CPU back end.

Compilation dominates the run time, so most tests share one size, `N_STEPS` in `N_SEQUENCES`.
"""

import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from bayeshmm import trellis
from bayeshmm.trellis import jax_recursions as recursions
from bayeshmm.trellis.jax_recursions import chunks, semirings, validation
from tests import oracles
from tests.trellis.cases import (
    REFERENCE_CASES,
    TrellisCase,
    compute_reference_counts,
    sample_stochastic_rows,
)

EXACT = {"rtol": 0, "atol": 1e-9, "equal_nan": False}
N_STEPS, N_SEQUENCES = 80, 20
# No chunk length divides N_STEPS, so the last chunk is padded.
SCHEDULES = {
    "overlap": chunks.Schedule(3, 6, 3, use_transfer_matrices=True),
    "transfer-matrices": chunks.Schedule(3, 0, 3, use_transfer_matrices=True),
    "sequential": chunks.Schedule(3, 0, 7, use_transfer_matrices=False),
}
SCHEDULE_NAMES = [
    "overlap",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("transfer-matrices", "sequential")),
]
# The two cases with a shape of their own need separate compilations.
REFERENCE_CASES = [
    pytest.param(*case.values, id=case.id, marks=pytest.mark.slow)
    if case.id in ("one_state", "time_varying")
    else case
    for case in REFERENCE_CASES
]
PER_STEP = [False, pytest.param(True, marks=pytest.mark.slow)]


def sample_paths(*arguments):
    return recursions.sample_paths(*arguments, key=jax.random.key(0), draws=2000)


DECODERS = [recursions.filter, recursions.smooth_with_counts, recursions.viterbi, sample_paths]
compute_gradient = jax.jit(jax.value_and_grad(recursions.log_likelihood, (0, 1, 2)))


@pytest.fixture(scope="module", autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="class")
def schedule(request):
    """Split even short inputs into many chunks."""
    with pytest.MonkeyPatch.context() as patch:
        selected = SCHEDULES[getattr(request, "param", "overlap")]
        patch.setattr(validation, "choose_schedule", lambda *sizes: selected)
        yield


def generate_problem(seed, *, per_step=False, zeros=0.0, scale=1, impossible=0.0):
    """Return a 3-state problem with missing steps, and ragged sequences of 1 to 7 steps."""
    rng = np.random.default_rng(seed)
    offsets = rng.integers(0, 4, N_SEQUENCES // 2)
    lengths = rng.permutation([*(4 + offsets), *(4 - offsets)])
    transition = sample_stochastic_rows(rng, (N_STEPS, 3, 3) if per_step else (3, 3), zeros)
    log_emission = scale * rng.normal(size=(N_STEPS, 3))
    log_emission[rng.random(N_STEPS) < 0.2] = 0
    log_emission[rng.random((N_STEPS, 3)) < impossible] = -np.inf
    return TrellisCase(sample_stochastic_rows(rng, (3,), zeros), transition, log_emission, lengths)


def draw_problem(data, **options):
    return generate_problem(
        data.draw(st.integers(0, 2**32)),
        zeros=data.draw(st.sampled_from([0.0, 0.5])),
        scale=data.draw(st.sampled_from([1, 40, 300, 2000])),
        **options,
    )


def pad_problem(initial, transition, log_emission, lengths):
    """Append sequences of missing steps, which have a log-likelihood of 0, up to `N_STEPS`."""
    widths = [(0, N_STEPS - len(log_emission)), (0, 0)]
    if np.ndim(transition) == 3:
        transition = np.pad(transition, [*widths, (0, 0)], mode="edge")
    lengths = [*lengths, *[1] * (N_SEQUENCES - len(lengths) - 1)]
    lengths = np.array([*lengths, N_STEPS - sum(lengths)])
    return TrellisCase(
        np.array(initial, float), np.array(transition, float), np.pad(log_emission, widths), lengths
    )


def compute_frequency_error(sampled, problem):
    """Return the largest error of a path's frequency in standard errors; inf if it is forbidden."""
    errors = []
    for steps, sequence in problem.iterate_sequences():
        _, joint = oracles.enumerate_paths(*sequence)
        indices = np.ravel_multi_index(sampled[:, steps].T, (3,) * len(sequence[2]))
        counts, expected = np.bincount(indices, minlength=len(joint)), softmax(joint) * len(sampled)
        is_forbidden = counts[joint == -np.inf].any()
        errors.append(
            np.inf if is_forbidden else max(abs(counts - expected) / (expected + 1) ** 0.5)
        )
    return max(errors)


def assert_matches_cpu_kernels(problem):
    smoothed, counts = recursions.smooth_with_counts(*problem)
    expected_smoothed, expected_counts = trellis.smooth_with_counts(*problem)
    assert_allclose(smoothed, expected_smoothed, rtol=0, atol=1e-11, equal_nan=False)
    assert_allclose(counts, expected_counts, rtol=1e-11, atol=1e-11, equal_nan=False)
    total = recursions.log_likelihood(*problem)
    assert_allclose(total, trellis.log_likelihood(*problem), rtol=1e-12)
    best, expected_best = recursions.viterbi(*problem), trellis.viterbi(*problem)
    assert_array_equal(best.states, expected_best.states)
    assert_allclose(best.log_prob, expected_best.log_prob, rtol=1e-12)


@pytest.mark.parametrize("schedule", SCHEDULE_NAMES, indirect=True)
@pytest.mark.usefixtures("schedule")
class TestSchedules:
    @pytest.mark.parametrize(("problem", "expected"), REFERENCE_CASES)
    def test_reference_case_matches_80_digit_arithmetic(self, problem, expected):
        n_steps, padded = len(problem.log_emission), pad_problem(*problem)
        assert_allclose(
            recursions.log_likelihood(*padded), float(expected["log_likelihood"]), **EXACT
        )
        if expected["smoothed"] is None:
            with pytest.raises(ValueError, match="impossible") as cpu_error:
                trellis.viterbi(*padded)
            location = re.search(r"step \d+ of sequence \d+", str(cpu_error.value)).group()
            for decode in (recursions.smooth_with_counts, recursions.viterbi):
                with pytest.raises(ValueError, match=f"impossible .* {location}:"):
                    decode(*padded)
            return
        smoothed, counts = recursions.smooth_with_counts(*padded)
        assert_allclose(smoothed[:n_steps], expected["smoothed"], **EXACT)
        sequence_counts = [
            compute_reference_counts(*sequence) for _, sequence in padded.iterate_sequences()
        ]
        expected_counts = np.vstack(sequence_counts) if counts.ndim == 3 else sum(sequence_counts)
        assert_allclose(counts, expected_counts, **EXACT)
        best = recursions.viterbi(*padded)
        assert_allclose(best.log_prob, trellis.viterbi(*padded).log_prob, **EXACT)
        if expected["viterbi_path"] is not None:
            assert_array_equal(best.states[:n_steps], expected["viterbi_path"])

    @pytest.mark.parametrize("per_step", PER_STEP)
    @given(data=st.data())
    def test_log_likelihood_matches_enumeration(self, per_step, data):
        problem = draw_problem(data, per_step=per_step, impossible=0.05)
        assert_allclose(
            recursions.log_likelihood(*problem), problem.compute_log_likelihoods().sum(), **EXACT
        )

    @pytest.mark.parametrize("per_step", PER_STEP)
    @given(data=st.data())
    def test_smoothing_and_counts_match_enumeration(self, per_step, data):
        problem = draw_problem(data, per_step=per_step)
        results = recursions.smooth_with_counts(*problem)
        for result, expected in zip(results, problem.compute_expectations(), strict=True):
            assert_allclose(result, expected, **EXACT)

    @pytest.mark.parametrize("per_step", PER_STEP)
    @given(data=st.data())
    def test_viterbi_matches_enumeration(self, per_step, data):
        problem = draw_problem(data, per_step=per_step)
        best, total = jax.device_get(recursions.viterbi(*problem)), 0.0
        for steps, sequence in problem.iterate_sequences():
            paths, joint = oracles.enumerate_paths(*sequence)
            assert_allclose(joint[(paths == best.states[steps]).all(axis=1)], joint.max(), **EXACT)
            total += joint.max()
        assert_allclose(best.log_prob, total, **EXACT)

    def test_viterbi_breaks_ties_by_lowest_state_index(self):
        # Each sequence has several best paths. The lowest last state is taken, then its lowest
        # predecessor, and so on; choosing from the first step on would give other paths.
        problem = generate_problem(0)._replace(
            initial=np.full(3, 1 / 3),
            transition=(1 - np.eye(3)) / 2,
            log_emission=np.zeros((80, 3)),
        )
        expected = np.concatenate([np.arange(length)[::-1] % 2 for length in problem.lengths])
        assert_array_equal(trellis.viterbi(*problem).states, expected)
        assert_array_equal(recursions.viterbi(*problem).states, expected)

    def test_chain_that_does_not_mix_matches_cpu_kernels(self):
        # No message is small, so only the comparison of boundary messages can reject the overlap.
        log_emission = 0.1 * np.random.default_rng(0).normal(size=(60, 3))
        transition = (1 - 3e-9) * np.eye(3) + 1e-9
        assert_matches_cpu_kernels(pad_problem([0.1, 0.2, 0.7], transition, log_emission, [60]))

    def test_underflow_inside_a_chunk_matches_cpu_kernels(self):
        # State 2 underflows and revives within the first sequence, which is one chunk. The other
        # sequences are short, so the overlap converges and no boundary message is small.
        transition = np.array([[0.5, 0.5, 0], [0.5, 0.5, 0], [0.25, 0.25, 0.5]])
        log_emission = np.zeros((N_STEPS, 3))
        log_emission[:3] = [[0, 0, -750], [-400, -400, 0], [-400, -400, 0]]
        lengths = np.array([3, 5, *[4] * 18])
        assert_matches_cpu_kernels(
            TrellisCase(np.full(3, 1 / 3), transition, log_emission, lengths)
        )

    def test_subnormal_probability_is_not_flushed_to_zero(self):
        transition = [[1, 1e-310, -0.0], [0, 1, 0], [0, 0, 1]]
        log_emission = [[0, -5000, -5000], [-5000, 0, 0]]
        assert_matches_cpu_kernels(pad_problem([1, 0, 0], transition, log_emission, [2]))

    def test_unreachable_state_does_not_round_the_backward_messages(self):
        log_emission = np.random.default_rng(0).normal(size=(60, 3))
        log_emission[40] = [-1e12, -1e12, 0]
        transition = [[0.7, 0.3, 0], [0.4, 0.6, 0], [0, 0, 1]]
        problem = pad_problem([0.5, 0.5, 0], transition, log_emission, [60])
        # The outlier is rounded to 1e-4, which affects only the steps near it.
        smoothed = recursions.smooth_with_counts(*problem)[0]
        assert_allclose(smoothed[:20], trellis.smooth(*problem)[:20], **EXACT)


@pytest.mark.usefixtures("schedule")
class TestTransformations:
    @given(data=st.data())
    def test_filter_matches_cpu_kernels(self, data):
        problem = draw_problem(data)
        assert_allclose(recursions.filter(*problem), trellis.filter(*problem), **EXACT)

    def test_filter_is_normalized_after_an_outlier_in_all_reachable_states(self):
        log_emission = [[0, 0, 0], [-1e30, -1e30, 0]]
        filtered = recursions.filter(*pad_problem([0.5, 0.5, 0], np.eye(3), log_emission, [2]))
        assert_allclose(filtered[1], [0.5, 0.5, 0], **EXACT)

    @pytest.mark.parametrize("per_step", PER_STEP)
    @pytest.mark.parametrize(("zeros", "scale"), [(0.0, 1), (0.5, 1), (0.5, 2000)])
    def test_sampled_paths_have_their_posterior_frequencies(self, per_step, zeros, scale):
        problem = generate_problem(1, per_step=per_step, zeros=zeros, scale=scale)
        assert compute_frequency_error(np.asarray(sample_paths(*problem)), problem) < 5

    def test_path_frequencies_reject_a_transposed_chain(self):
        cycle = 0.1 + 0.7 * np.roll(np.eye(3), 1, axis=1)
        problem = generate_problem(0)._replace(transition=cycle)
        sampled = np.asarray(sample_paths(*problem))
        assert compute_frequency_error(sampled, problem._replace(transition=cycle.T)) > 10

    @pytest.mark.parametrize("per_step", PER_STEP)
    @pytest.mark.parametrize(("zeros", "scale"), [(0.0, 1), (0.5, 300)])
    def test_gradient_matches_finite_differences(self, per_step, zeros, scale):
        problem = generate_problem(2, per_step=per_step, zeros=zeros, scale=scale)
        _, gradients = compute_gradient(*problem)
        rng = np.random.default_rng(0)
        for name, gradient in zip(problem._fields, gradients, strict=False):
            value = getattr(problem, name)
            direction = value * rng.normal(size=value.shape) / abs(value).max()

            def compute_total(step, name=name, value=value, direction=direction):
                return (
                    problem._replace(**{name: value + step * direction})
                    .compute_log_likelihoods()
                    .sum()
                )

            expected = oracles.compute_numerical_gradient(compute_total, 0.0, step=1e-4)
            assert_allclose((gradient * direction).sum(), expected, rtol=1e-6, atol=1e-6)
        assert not np.asarray(gradients[1])[problem.transition == 0].any()

    def test_impossible_data_has_zero_gradient(self):
        problem = generate_problem(0)
        problem.log_emission[41] = -np.inf
        total, gradients = compute_gradient(*problem)
        assert total == -np.inf
        assert not any(gradient.any() for gradient in gradients)

    @pytest.mark.parametrize("decode", DECODERS)
    def test_impossible_data_error_names_the_step_and_sequence(self, decode):
        log_emission = np.zeros((20, 3))
        log_emission[9, :2] = log_emission[15, 1:] = -np.inf
        transition = [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]]
        with pytest.raises(ValueError, match=r"impossible .* step 11 of sequence 1:"):
            decode(*pad_problem([1.0, 0, 0], transition, log_emission, [4, 16]))

    @pytest.mark.parametrize("function", [recursions.log_likelihood, *DECODERS])
    @pytest.mark.parametrize("value", [np.nan, np.inf])
    def test_invalid_log_emission_is_named(self, function, value):
        problem = generate_problem(0)
        problem.log_emission[7, 1] = value
        with pytest.raises(ValueError, match=rf"log_emission\[7, 1\] is {value}"):
            function(*problem)

    @pytest.mark.parametrize("lengths", [[5] * 20, [0, 8, *[4] * 18], [-1, 9, *[4] * 18]])
    def test_invalid_traced_lengths_give_nan(self, lengths):
        total, _ = compute_gradient(*generate_problem(0)._replace(lengths=np.array(lengths)))
        assert np.isnan(total)

    @pytest.mark.slow
    def test_vmap_gives_the_results_of_separate_calls(self):
        def compute_results(*problem):
            path = recursions.sample_paths(*problem, key=jax.random.key(0))
            return recursions.smooth(*problem), *recursions.viterbi(*problem), path

        problems = [generate_problem(0), generate_problem(1, zeros=0.5, scale=300)]
        problems.append(generate_problem(2))
        problems[2].log_emission[41] = -np.inf
        batch = [np.stack(values) for values in zip(*problems, strict=True)]
        smoothed, states, log_prob, paths = jax.jit(jax.vmap(compute_results))(*batch)
        for index, problem in enumerate(problems[:2]):
            assert_allclose(smoothed[index], trellis.smooth(*problem), **EXACT)
            assert_allclose(log_prob[index], trellis.viterbi(*problem).log_prob, **EXACT)
            assert_array_equal(states[index], recursions.viterbi(*problem).states)
            expected_path = recursions.sample_paths(*problem, key=jax.random.key(0))
            assert_array_equal(paths[index], expected_path)
        assert log_prob[2] == -np.inf
        assert_array_equal(smoothed[2], 0)
        assert_array_equal([states[2], paths[2]], -1)

    @pytest.mark.slow
    def test_gradient_of_nested_vmap_is_weighted_by_the_cotangents(self):
        problem, rng = generate_problem(0), np.random.default_rng(0)
        transitions, weights = sample_stochastic_rows(rng, (2, 3, 3), 0.3), rng.normal(size=(2, 2))
        emissions = problem.log_emission * np.array([1, 300])[:, None, None]
        inner = jax.vmap(recursions.log_likelihood, in_axes=(None, None, 0, None))
        outer = jax.vmap(inner, in_axes=(None, 0, None, None))

        def compute_total(transitions):
            return (weights * outer(problem.initial, transitions, emissions, problem.lengths)).sum()

        expected = np.zeros((2, 3, 3))
        for i, j in np.ndindex(2, 2):
            selected = problem._replace(transition=transitions[i], log_emission=emissions[j])
            expected[i] += weights[i, j] * trellis.smooth_with_counts(*selected)[1]
        assert_allclose(jax.grad(compute_total)(transitions) * transitions, expected, **EXACT)

    def test_unsupported_derivatives_raise_an_error(self):
        initial, transition, log_emission, _ = generate_problem(0)
        for function in (recursions.smooth, jax.grad(recursions.log_likelihood, 2)):
            with pytest.raises(NotImplementedError, match="not differentiable"):
                jax.eval_shape(jax.jacrev(function, 2), initial, transition, log_emission)

    def test_vmap_keeps_the_fallback_conditional(self):
        # A batched predicate would replace the conditional by both branches and a selection.
        initial, transition, log_emission, _ = generate_problem(0)
        batched = jax.jit(jax.vmap(recursions.log_likelihood, in_axes=(None, None, 0)))
        lowered = batched.lower(initial, transition, np.stack([log_emission] * 2))
        assert "stablehlo.case" in lowered.as_text()

    def test_cuda_lowering_has_no_host_callback(self):
        def find_host_calls(function, platform):
            traced = jax.jit(function).trace(*generate_problem(0))
            text = traced.lower(lowering_platforms=(platform,)).as_text()
            return re.findall(r"callback|stablehlo\.(?:send|recv|infeed|outfeed)", text)

        def run_all(*problem):
            return compute_gradient(*problem), [decode(*problem) for decode in DECODERS]

        def call_cpu_kernel(*problem):
            result_type = jax.ShapeDtypeStruct((), jnp.float64)
            return jax.pure_callback(trellis.log_likelihood, result_type, *problem)

        assert find_host_calls(call_cpu_kernel, "cpu")
        assert not find_host_calls(run_all, "cuda")


def test_overlap_is_verified_only_for_a_chain_that_mixes():
    @jax.jit
    def is_verified(transition):
        weights = np.random.default_rng(0).uniform(0.5, 1, (1000, 2))
        chain = chunks.Chain(jnp.array(weights), transition, jnp.arange(1000) == 999)
        return chunks.iterate_sweeps(semirings.SCALED, chain, 32, 3)[1]

    assert is_verified(np.array([[0.7, 0.3], [0.4, 0.6]]))
    # After two sweeps, these boundary messages still have errors near 0.7**64 = 1e-10.
    assert not is_verified(np.array([[0.85, 0.15], [0.15, 0.85]]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_states", "lengths"), [(4, [30_000, 1, 513, 2, 1100]), (70, [100, 1, 63, 2, 80] * 6)]
)
def test_long_sequences_match_cpu_kernels_with_the_default_schedule(n_states, lengths):
    rng, identity = np.random.default_rng(n_states), np.eye(n_states)
    dense = sample_stochastic_rows(rng, (n_states, n_states))
    left_to_right = 0.9 * identity + 0.1 * np.eye(n_states, k=1)
    left_to_right[-1, -1] = 1
    noise = rng.normal(size=(sum(lengths), n_states))
    for transition, scale in [
        (dense, 3),
        (0.999 * identity + 0.001 * dense, 0.05),
        (left_to_right, 3),
    ]:
        assert_matches_cpu_kernels(TrellisCase(dense[0], transition, scale * noise, lengths))


@pytest.mark.parametrize("function", [recursions.log_likelihood, recursions.smooth, *DECODERS])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": [40, 30]}, "lengths sum to 70, but the data has 80"),
        ({"lengths": [40, 0, 40]}, r"lengths\[1\] is 0"),
        ({"lengths": [39.5, 40.5]}, r"lengths\[0\] is 39.5"),
        ({"lengths": 80}, "lengths must be a flat list"),
        ({"initial": [0.5, 0.6, 0]}, "sum of initial is 1.1"),
        ({"initial": [1.5, -0.5, 0]}, r"initial\[1\] is -0.5"),
        ({"initial": [1, 0]}, r"initial has shape \(2,\)"),
        ({"transition": np.diag([1, 1.1, 1])}, r"sum of transition\[1\] is 1.1"),
        ({"transition": np.diag([np.nan, 1, 1])}, r"transition\[0, 0\] is nan"),
        ({"transition": np.full((79, 3, 3), 1 / 3)}, r"transition has shape \(79, 3, 3\)"),
        ({"log_emission": np.zeros((0, 3))}, "log_emission must have shape"),
    ],
)
def test_invalid_argument_is_named(function, change, message):
    with pytest.raises(ValueError, match=message):
        function(*generate_problem(0)._replace(**change))


def test_complex_input_is_rejected():
    with pytest.raises(TypeError, match="log_emission must be an array of real numbers"):
        recursions.smooth([1], [[1]], [[1j]])


@pytest.mark.parametrize(("draws", "error"), [(0, ValueError), (2.5, TypeError)])
def test_invalid_draws_is_named(draws, error):
    with pytest.raises(error, match="draws must be"):
        recursions.sample_paths(*generate_problem(0), key=jax.random.key(0), draws=draws)


@pytest.mark.slow
def test_float32_input_is_computed_in_float64():
    log_emission = np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32)
    arguments = [1, 0], np.float32([[0.75, 0.25], [0.5, 0.5]]), log_emission
    assert_allclose(
        recursions.log_likelihood(*arguments), trellis.log_likelihood(*arguments), 1e-14
    )


def test_disabled_float64_raises_an_error():
    with jax.enable_x64(False), pytest.raises(RuntimeError, match="jax_enable_x64"):
        recursions.log_likelihood(*generate_problem(0))


def run_python(code):
    root = Path(__file__).parents[2]
    return subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)


def test_bayeshmm_imports_without_jax_and_the_error_names_the_extra():
    process = run_python(
        "import sys; sys.modules['jax'] = None; import bayeshmm; print('imported')\n"
        "import bayeshmm.trellis.jax_recursions"
    )
    assert process.stdout == "imported\n"
    assert "bayeshmm[jax]" in process.stderr.splitlines()[-1]


def test_package_loads_alone_and_changes_no_setting():
    process = run_python(
        "import sys, jax; from benchmarks import gpu; settings = dict(jax.config.values)\n"
        "gpu.load_recursions().smooth\n"
        "print(settings.items() <= jax.config.values.items(), 'bayeshmm' in sys.modules)"
    )
    assert process.stdout == "True False\n", process.stderr
