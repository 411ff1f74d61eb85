"""Saving: encode a fit, check that it can be decoded again, and write it."""

import os

from bayeshmm.data import Sequences
from bayeshmm.inference import InferenceResult
from bayeshmm.model import DeclaredModel
from bayeshmm.results import FittedModel, emit_fit_warning
from bayeshmm.serialization import contents
from bayeshmm.serialization.atomic_write import resolve_target
from bayeshmm.serialization.container import convert_group, write_container
from bayeshmm.serialization.records import DECODING_ERRORS, UnstorableError
from bayeshmm.serialization.schema import ModelCodec
from bayeshmm.serialization.values import Arrays, Codec, Description


def _encode_and_decode(values: dict[str, object], codec: Codec) -> tuple[Description, Description]:
    """Return `values` encoded, and decoded again as `load` will decode them."""
    encoded, decoded = {}, {}
    for key, value in values.items():
        try:
            encoded[key] = codec.encode(value)
            decoded[key] = codec.decode(encoded[key])
        except DECODING_ERRORS as error:
            cause = error if isinstance(error, UnstorableError) else f"decoding raises {error!r}"
            remedy = "use rename_states" if key == "states" else "convert them before fitting"
            raise TypeError(
                f"nothing was saved: in the fit's {key}, {cause}. Labels can be text, numbers or "
                f"dates; {remedy}"
            ) from error
    return encoded, decoded


def _encode_model(
    fitted: FittedModel,
    decoded: Description,
    result: InferenceResult,
    data: Sequences | None,
    arrays: Arrays,
) -> Description:
    """Return the encoded model and add its arrays to `arrays`.

    Raises `ValueError` or `UnstorableError` unless decoding it gives the same model.
    """
    if not isinstance(fitted.model, DeclaredModel):
        raise ValueError("a user-defined PyMC model is code")
    codec = ModelCodec(dict(arrays))
    encoded: Description = codec.encode(fitted.model)
    try:
        restored = contents.build_declared_fit(codec.decode(encoded), decoded, result, data)
        contents.check_scores(restored, decoded["scores"])
    except DECODING_ERRORS as error:
        raise ValueError(f"a copy built from its arguments differs: {error}") from error
    arrays.update(codec.arrays)
    return encoded


def save_fit(fitted: FittedModel, path: str | os.PathLike[str]) -> None:
    """Write `fitted` to `path`, as `Fit.save` documents."""
    target = resolve_target(path)
    values, codec = contents.describe_fit(fitted), Codec()
    draws = values["draws"]
    groups, posterior_names = {}, {}
    for name, node in fitted.idata.children.items():
        groups[name], netcdf_names = convert_group(node.to_dataset())
        if name == "posterior" and values["pymc"] is None:
            posterior_names = netcdf_names
    # Draws that the `posterior` group holds are stored as the name of their variable.
    values["draws"] = {name: posterior_names.get(name, array) for name, array in draws.items()}
    description, decoded = _encode_and_decode(values, codec)
    try:
        result, data = (
            contents.build_result(decoded | {"draws": draws}),
            contents.build_data(decoded),
        )
        if isinstance(fitted.model, DeclaredModel):
            contents.check_draws(fitted.model, draws)
    except ValueError as error:
        raise ValueError(f"nothing was saved, since bh.load would reject it: {error}") from error
    model_error = None
    try:
        description["model"] = _encode_model(fitted, decoded, result, data, codec.arrays)
    except (UnstorableError, ValueError) as error:
        description["model"], model_error = None, error
    write_container(target, groups, description, codec.arrays)
    # After the write, so that the draws are saved even if warnings are raised as errors.
    if model_error is not None:
        emit_fit_warning(
            f"The draws and the data are saved, but not the model ({model_error}). Keep the code "
            "that builds it: this file opens only with bh.load(path, model=...)."
        )
