"""The stored form of each transition. See `schema` for the rules."""

from collections.abc import Callable
from copy import replace

from numpy.typing import ArrayLike

from bayeshmm.parameters import AxisLabels, fix_parameters
from bayeshmm.serialization.records import (
    OMITTED,
    Accessors,
    Declaration,
    Record,
    Supplement,
    omit_none,
)
from bayeshmm.transitions import (
    Coupled,
    DirichletRows,
    Factorial,
    HierarchicalRows,
    LogitRows,
    SemiMarkov,
    Transition,
    encode_label_range,
)


def _build_setting_accessors(*names: str) -> Accessors[Transition]:
    """Return accessors for the priors or fixed values of the parameters in `names`."""

    def build_accessor(name: str) -> Callable[[Transition], object]:
        return lambda transition: transition.settings.get(name, OMITTED)

    return {name: build_accessor(name) for name in names}


def _restore_fixed_values(transition: Transition, /, **values: ArrayLike | None) -> Transition:
    return fix_parameters(transition, {name: x for name, x in values.items() if x is not None})


def _restore_sequences(
    transition: Transition, /, sequence: AxisLabels, **values: ArrayLike | None
) -> Transition:
    return replace(_restore_fixed_values(transition, **values), sequences=tuple(sequence))


_ROW_PRIOR: Accessors[DirichletRows | HierarchicalRows | Factorial | Coupled] = {
    "concentration": lambda x: x.rows.concentration,
    "sticky": lambda x: x.rows.sticky,
    "allowed": lambda x: x.rows.allowed,
}

TRANSITIONS: dict[str, Declaration] = {
    "DirichletRows": Declaration[DirichletRows](
        (DirichletRows,),
        Record({**_ROW_PRIOR, "order": lambda x: x.order}, DirichletRows),
        {
            "fixed": Supplement(
                Record(_build_setting_accessors("transition"), _restore_fixed_values),
                is_present=lambda x: x.settings["transition"] is not None,
            )
        },
    ),
    "LogitRows": Declaration[LogitRows](
        (LogitRows,),
        Record({"formula": lambda x: x.predictor, "allowed": lambda x: x.allowed}, LogitRows),
    ),
    "HierarchicalRows": Declaration[HierarchicalRows](
        (HierarchicalRows,),
        Record({**_ROW_PRIOR, **_build_setting_accessors("strength")}, HierarchicalRows),
        {
            "fixed": Supplement(
                Record(
                    {
                        "transition": lambda x: omit_none(x.settings["transition"]),
                        "sequence_transition": lambda x: omit_none(
                            x.settings["sequence_transition"]
                        ),
                        "sequence": lambda x: x.sequences,
                    },
                    _restore_sequences,
                    {"transition": None, "sequence_transition": None},
                ),
                is_present=lambda _: True,
            )
        },
    ),
    "SemiMarkov": Declaration[SemiMarkov](
        (SemiMarkov,),
        Record(
            {
                **_build_setting_accessors("jump", "dwell_mu", "dwell_alpha", "hazard"),
                "dwell": lambda x: x.dwell,
                "max_dwell": lambda x: x.max_dwell,
                "concentration": lambda x: x.rows.concentration,
                "allowed": lambda x: x.rows.allowed,
            },
            SemiMarkov,
            {"dwell_mu": None, "dwell_alpha": None, "hazard": None},
        ),
    ),
    "Factorial": Declaration[Factorial](
        (Factorial,),
        Record(
            {
                **_build_setting_accessors("transition"),
                "processes": lambda x: encode_label_range(x.process_structure.names),
                "effect": lambda x: x.process_structure.effect,
                **_ROW_PRIOR,
            },
            Factorial,
        ),
    ),
    "Coupled": Declaration[Coupled](
        (Coupled,), Record({**_build_setting_accessors("transition"), **_ROW_PRIOR}, Coupled)
    ),
}
