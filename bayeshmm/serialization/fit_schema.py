"""The schema of a file's description, apart from its model. The keys are the file format."""

from bayeshmm.data import Sequences
from bayeshmm.inference import MultiStartResult
from bayeshmm.serialization.records import Record

# The top level. `contents.describe_fit` reads all of these from a fit, except "model".
DESCRIPTION_KEYS = (
    "states",
    "estimate",
    "method",
    "n_chains",
    "draws",
    "sample_stats",
    "search",
    "notes",
    "data",
    "known_states",
    "scores",
    "pymc",
    "process",
    "model",
)
PYMC_KEYS = ("name", "align")

SEARCH = Record[MultiStartResult](
    {
        "converged": lambda x: x.converged,
        "history": lambda x: x.history,
        "n_starts": lambda x: x.n_starts,
        "n_collapsed": lambda x: x.n_collapsed,
        "rivals": lambda x: x.rivals,
    },
    lambda converged, history, n_starts, n_collapsed, rivals: MultiStartResult(
        converged=converged,
        history=history,
        n_starts=n_starts,
        n_collapsed=n_collapsed,
        rivals=rivals,
    ),
)

DATA = Record[Sequences](
    {
        "cells": lambda x: x.cells,
        "columns": lambda x: x.columns,
        "bounds": lambda x: x.bounds,
        "named": lambda x: x.named,
        "rows": lambda x: x.rows,
        "index": lambda x: x.index,
        "keys": lambda x: x.keys,
        "grid": lambda x: x.grid,
        "frequency": lambda x: x.frequency,
        "row_labels": lambda x: x.row_labels,
    },
    lambda **stored: Sequences(
        cells=stored["cells"],
        columns=stored["columns"],
        bounds=stored["bounds"],
        named=stored["named"],
        rows=stored["rows"],
        index=stored["index"],
        keys=stored["keys"],
        grid=stored["grid"],
        frequency=stored["frequency"],
        row_labels=stored["row_labels"],
    ),
)
