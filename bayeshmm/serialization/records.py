"""The types in which the schema is written, and the errors of encoding and decoding."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

# What the accessor of an optional key returns to leave the key out of the file.
OMITTED: Final = object()

type Accessors[T] = Mapping[str, Callable[[T], object]]
# Decoded values by stored key. Their types are unchecked until a constructor validates them.
type Values = dict[str, Any]


def omit_none(value: object) -> object:
    """Return `value`, or `OMITTED` if it is None."""
    return OMITTED if value is None else value


def validate_keys(
    name: str, stored: object, expected: Collection[str], optional: Collection[str] = ()
) -> None:
    """Raise `ValueError` unless `stored` is a dict with the `expected` keys and no others.

    Those of them that are in `optional` may be absent.
    """
    if not isinstance(stored, dict):
        raise ValueError(f"the stored {name} must be a mapping, got {stored!r:.80}")
    unknown = [key for key in stored if key not in expected]
    missing = [key for key in expected if key not in stored and key not in optional]
    problems = [
        f"the {kind} keys {keys!r:.80}"
        for kind, keys in (("unknown", unknown), ("missing", missing))
        if keys
    ]
    if problems:
        raise ValueError(f"the stored {name} has {' and '.join(problems)}")


@dataclass(frozen=True)
class Record[T]:
    """The stored keys of one type, and the function that rebuilds it from their values.

    Attributes
    ----------
    accessors
        For each key, in stored order, the function that reads its value from the object.
    build
        Called with one keyword argument for each key.
    defaults
        The optional keys, and the value that the absence of each stands for.
    """

    accessors: Accessors[T]
    build: Callable[..., Any]
    defaults: Mapping[str, object] = field(default_factory=dict)

    def read_values(self, source: T) -> Values:
        """Return the values to store for `source`, by key."""
        values = {key: accessor(source) for key, accessor in self.accessors.items()}
        return {key: value for key, value in values.items() if value is not OMITTED}

    def restore(self, name: str, values: Values, *arguments: object) -> Any:
        """Return `build(*arguments, **values)`. `name` identifies the record in errors."""
        validate_keys(name, values, self.accessors, self.defaults)
        return self.build(*arguments, **{**self.defaults, **values})


@dataclass(frozen=True)
class Supplement[T]:
    """State that no constructor takes. The `record` is built with the new object first."""

    record: Record[T]
    is_present: Callable[[T], bool]


@dataclass(frozen=True)
class Declaration[T]:
    """The stored form of a model, a component or a prior.

    Attributes
    ----------
    classes
        The exact types that it stores. A user's subclass can override any method, so is excluded.
    arguments
        The constructor's arguments.
    supplements
        The optional sections beside the arguments, by key.
    """

    classes: tuple[type[T], ...]
    arguments: Record[T]
    supplements: Mapping[str, Supplement[T]] = field(default_factory=dict)


# What constructors raise for arguments that are malformed or do not fit together.
DECODING_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    NotImplementedError,
    RecursionError,
    StopIteration,
)


class UnstorableError(TypeError):
    """The file format has no encoding for a value."""
