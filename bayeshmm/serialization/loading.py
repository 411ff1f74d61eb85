"""Reading a saved fit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from bayeshmm.model import DeclaredModel
from bayeshmm.results import FittedModel
from bayeshmm.serialization import contents
from bayeshmm.serialization.container import read_container
from bayeshmm.serialization.contents import check_redundant_values
from bayeshmm.serialization.fit_schema import DESCRIPTION_KEYS
from bayeshmm.serialization.formula_migration import select_formula_version
from bayeshmm.serialization.migrations import migrate_version_1
from bayeshmm.serialization.records import DECODING_ERRORS, validate_keys
from bayeshmm.serialization.schema import ModelCodec
from bayeshmm.serialization.values import Codec

if TYPE_CHECKING:
    import pymc as pm


@contextmanager
def _add_error_context(cause: str) -> Iterator[None]:
    try:
        yield
    except DECODING_ERRORS as error:
        detail = error if type(error) is ValueError else repr(error)
        raise ValueError(f"{cause}: {detail}") from error


def load_fit(path: str | os.PathLike[str], model: "DeclaredModel | pm.Model | None") -> FittedModel:
    """Return the fit that is saved at `path`, as `bh.load` documents."""
    name = repr(os.fspath(path))
    file = read_container(Path(path).expanduser())
    stored, arrays, posterior = file.description, file.arrays, file.posterior
    with _add_error_context(f"{name} is damaged, or from a newer release"):
        if file.version == 1:
            stored, arrays = migrate_version_1(stored, arrays)
        validate_keys("description", stored, DESCRIPTION_KEYS)
        declaration = stored.pop("model")
        decoded = {key: Codec(arrays).decode(value) for key, value in stored.items()}
        for key, draws in decoded["draws"].items():
            if isinstance(draws, str):
                n_chains, n_draws, *shape = posterior[draws].shape
                decoded["draws"][key] = posterior[draws].reshape(n_chains * n_draws, *shape)
        result, data = contents.build_result(decoded), contents.build_data(decoded)
        is_from_pymc = decoded["pymc"] is not None
        if model is None and declaration is not None:
            declared = ModelCodec(arrays).decode(declaration)
            if not isinstance(declared, DeclaredModel):
                raise ValueError("it describes no model")
            fitted = contents.build_declared_fit(declared, decoded, result, data)
            if file.version == 1:
                check_redundant_values(fitted, decoded["scores"])
            return fitted
    kind = "pm.Model" if is_from_pymc else "bh.HMM"
    if model is None:
        raise ValueError(
            f"{name} holds the draws and the data of a model with user-defined components, which "
            f"are not saved; pass the {kind} that was fitted as bh.load(path, model=...)"
        )
    if isinstance(model, DeclaredModel) == is_from_pymc:
        raise TypeError(f"model must be the {kind} that was fitted, got {model!r:.80}")
    with _add_error_context(f"model is not the one that was saved in {name}"):
        if is_from_pymc:
            fitted = contents.build_pymc_fit(model, decoded, result)
        else:
            if result.estimate == "known":
                model = model.fix_parameters(
                    {key: values[0] for key, values in result.draws.items()}
                )
            model = select_formula_version(model, decoded, result, data)
            fitted = contents.build_declared_fit(model, decoded, result, data)
        contents.check_scores(fitted, decoded["scores"])
    return fitted
