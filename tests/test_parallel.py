"""`map_parallel` keeps the order of results and of errors, and joins its threads."""

import threading
import time

import numpy as np
import pytest

from bayeshmm import parallel


@pytest.mark.parametrize("cores", [1, 2, 5])
def test_results_are_ordered_and_lookahead_is_bounded(cores):
    started = []

    def process_item(item):
        started.append(item)
        time.sleep(0.001 * (item % 3))
        return item**2

    for position, result in enumerate(parallel.map_parallel(process_item, range(40), cores)):
        assert result == position**2
        assert len(started) <= position + 2 * cores + 2
    assert sorted(started) == list(range(40))


def test_items_run_concurrently_under_the_callers_error_state():
    barrier = threading.Barrier(3, timeout=10)

    def process_item(_):
        barrier.wait()
        return np.geterr()["divide"]

    with np.errstate(divide="raise"):
        assert list(parallel.map_parallel(process_item, range(3), 3)) == ["raise"] * 3


@pytest.mark.parametrize("cores", [1, 2, 5])
def test_the_first_error_in_order_is_raised(cores):
    def process_item(item):
        time.sleep(0.02 * (item == 3))
        if item >= 3:
            raise ValueError(f"item {item}")

    before = threading.active_count()
    with pytest.raises(ValueError, match="item 3"):
        list(parallel.map_parallel(process_item, range(100), cores))
    assert threading.active_count() <= before


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_failure_sets_the_stop_event(failing, error):
    stop, stopped, barrier = threading.Event(), [], threading.Barrier(2, timeout=10)

    def process_item(item):
        barrier.wait()
        if item == failing:
            raise error
        stopped.append(stop.wait(10))

    with pytest.raises(error):
        list(parallel.map_parallel(process_item, range(2), 2, stop))
    assert stopped == [True]


@pytest.mark.parametrize(
    ("n_items", "cells"), [(0, 5), (7, 0), (4, 10**6), (4, 20_000), (4000, 8000)]
)
def test_slices_cover_every_item_once(n_items, cells):
    items = list(range(n_items))
    parts = [items[part] for part in parallel.split_batches(n_items, cells)]
    assert [item for part in parts for item in part] == items
    for part in parts:
        assert len(part) == 1 or len(part) * cells <= parallel.BATCH_CELLS
        assert len(part) >= max(map(len, parts)) - 1
