"""Results from a trellis. One draw over many sequences is processed in chunks, on threads.

A chunk's tables fit in the CPU cache, and only the result is allocated for all the steps.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from bayeshmm import parallel
from bayeshmm.trellis.batch import ForwardTables, Trellis
from bayeshmm.types import Floats, Integers

# Formats the position of a step, for an error message.
type StepFormatter = Callable[[int], str]
type Chunk = tuple[slice, Trellis]


def _split_chunks(trellis: Trellis) -> list[Chunk]:
    """Return runs of whole sequences with their steps, or none if splitting would not help."""
    chain, log_emission = trellis.chain, trellis.log_emission
    if log_emission.size < parallel.BATCH_CELLS or len(log_emission) > 1 or len(chain.index):
        return []
    chunks = []
    for first, last in pairwise(parallel.split_sequence_batches(chain.bounds, chain.n_states)):
        steps = slice(chain.bounds[first], chain.bounds[last])
        chunks.append((steps, Trellis(chain.select_sequences(first, last), log_emission[:, steps])))
    return chunks if len(chunks) > 1 else []


def _build_chunk_formatter(steps: slice, format_step: StepFormatter) -> StepFormatter:
    return lambda step: format_step(steps.start + step)


def _sum_scores(scores: Floats) -> float:
    return scores.item() if scores.size == 1 else float(scores.sum())


def compute_log_likelihood(trellis: Trellis) -> float:
    """Return the log-likelihood of one draw, summed over sequences."""
    if not (chunks := _split_chunks(trellis)):
        return _sum_scores(trellis.log_likelihood())
    return sum(parallel.map_parallel(lambda chunk: _sum_scores(chunk[1].log_likelihood()), chunks))


def run_checked_forward(trellis: Trellis, format_step: StepFormatter) -> ForwardTables:
    """Return the forward tables, or raise a ValueError that names the first impossible step."""
    forward = trellis.forward()
    if forward.log_space_count:
        trellis.check_possible(forward.log_likelihood, format_step)
    return forward


def compute_probabilities(
    trellis: Trellis, compute_table: Callable[[ForwardTables], Floats], format_step: StepFormatter
) -> Floats:
    """Return the (B, T, K) array that `compute_table` computes from the forward tables."""
    if not (chunks := _split_chunks(trellis)):
        return compute_table(run_checked_forward(trellis, format_step))
    result = np.empty(trellis.log_emission.shape)

    def process_chunk(chunk: Chunk) -> None:
        result[:, chunk[0]] = compute_table(
            run_checked_forward(chunk[1], _build_chunk_formatter(chunk[0], format_step))
        )

    list(parallel.map_parallel(process_chunk, chunks))
    return result


def sample_paths(
    trellis: Trellis, n_paths: int, rng: np.random.Generator, format_step: StepFormatter
) -> Integers:
    """Return (B, `n_paths`, T) paths, sampled given the data."""
    n_draws, n_steps, _ = trellis.log_emission.shape
    if not (chunks := _split_chunks(trellis)):
        return run_checked_forward(trellis, format_step).sample(
            rng.random((n_draws, n_paths, n_steps))
        )
    result = np.empty((n_draws, n_paths, n_steps), dtype=np.int64)

    def process_chunk(job: tuple[Chunk, np.random.Generator]) -> None:
        (steps, chunk), chunk_rng = job
        uniforms = chunk_rng.random((n_draws, n_paths, steps.stop - steps.start))
        result[..., steps] = run_checked_forward(
            chunk, _build_chunk_formatter(steps, format_step)
        ).sample(uniforms)

    list(
        parallel.map_parallel(process_chunk, list(zip(chunks, rng.spawn(len(chunks)), strict=True)))
    )
    return result


def _decode_chunk(trellis: Trellis, format_step: StepFormatter) -> tuple[Integers, float]:
    tables = trellis.viterbi()
    if (log_prob := _sum_scores(tables.log_prob)) == -np.inf:
        trellis.check_possible(tables.log_prob, format_step)
    return tables.paths[0], log_prob


def decode_path(trellis: Trellis, format_step: StepFormatter) -> tuple[Integers, float]:
    """Return the (T,) Viterbi path of one draw, and its joint log probability with the data."""
    if not (chunks := _split_chunks(trellis)):
        return _decode_chunk(trellis, format_step)
    path = np.empty(trellis.log_emission.shape[1], dtype=np.int64)

    def process_chunk(chunk: Chunk) -> float:
        path[chunk[0]], log_prob = _decode_chunk(
            chunk[1], _build_chunk_formatter(chunk[0], format_step)
        )
        return log_prob

    return path, sum(parallel.map_parallel(process_chunk, chunks))
