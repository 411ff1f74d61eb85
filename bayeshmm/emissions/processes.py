"""Emissions of M parallel processes, whose states are the K^M joint states of the trellis."""

import dataclasses
from abc import abstractmethod
from collections.abc import Hashable, Mapping
from copy import replace
from typing import Self

import numpy as np

from bayeshmm.data import Sequences
from bayeshmm.emissions.composite import IndependentColumns, format_key, get_lags
from bayeshmm.emissions.default_priors import build_diffuse_prior
from bayeshmm.emissions.family import Family
from bayeshmm.emissions.family_emission import (
    FamilyEmission,
    create_family_emission,
    describe_family,
    get_declaration,
)
from bayeshmm.emissions.interface import (
    CdfPair,
    ChildStatistics,
    CompositeEmission,
    Description,
    Distribution,
    Emission,
    EncodedData,
    ObservedVariable,
)
from bayeshmm.emissions.lags import LaggedFamily
from bayeshmm.emissions.parameter_block import DensityStatistics, ParameterBlock
from bayeshmm.parameters import (
    Axes,
    AxisLabels,
    Component,
    ConjugateUpdates,
    CustomGibbsStep,
    CustomMaximization,
    CustomStateAxes,
    Draws,
    LikelihoodStatistics,
    Parameter,
    Parameters,
    Prior,
    Setting,
    SufficientStatistics,
    Tensor,
    align_to_axes,
    format_setting,
    is_formula,
    permute_processes,
    priors,
    run_default_gibbs_step,
    run_default_m_step,
    select_free_parameters,
)
from bayeshmm.state_mapping import ProcessMapping
from bayeshmm.types import Booleans, Floats, Integers

# The parameters of which an additive mean is a linear function.
_LINEAR_NAMES = ("mu", "effect")
# The domains that are closed under addition.
_ADDITIVE_DOMAINS = ("real", "positive", "nonnegative")


class ProcessEmission(Component):
    """An emission whose states are the joint states of several processes."""

    processes: tuple[Hashable, ...]

    @property
    @abstractmethod
    def symmetric_parameters(self) -> tuple[str, ...]:
        """The parameters whose priors do not count as distinguishing the states."""

    @abstractmethod
    def permute_states(self, draws: Draws, processes: Integers, states: Integers) -> Draws:
        """Relabel by the (B, M) order of the `processes` and (B, M, K) orders of their `states`."""


class SeparableProcesses(ProcessEmission):
    """A process emission with one child for each process, which depends on only its state."""

    member_states: Integers  # (joint states, M): the state of each process, once resolved


class AdditiveEffects(ProcessEmission):
    """A process emission whose mean is a sum of effects, relative to each process's first state."""

    @abstractmethod
    def get_effects(self, draws: Draws) -> Floats:
        """Return the (B, M, K) effect of every state, which is 0 for the first."""

    @abstractmethod
    def relabel_effects(self, parameters: Parameters, states: AxisLabels) -> Parameters | None:
        """Return another fit's `parameters` labeled by `states`, or None if it has no effects."""


class PerProcessColumns(IndependentColumns, SeparableProcesses):
    """`{column: family}` under `Coupled`: each variable depends on the state of one process."""

    _mappings: tuple[ProcessMapping, ...]  # set by `resolve_priors`

    def __init__(self, families: Mapping[Hashable, Family | Emission]) -> None:
        super().__init__(families)
        for key, child in zip(self.keys, self.children, strict=True):
            if isinstance(child, ProcessEmission) or get_lags(child).state_lags:
                raise TypeError(
                    f"emission[{key!r}] depends on earlier states, which Coupled does not support"
                )
        self.processes = tuple(map(format_key, self.keys))

    @property
    def symmetric_parameters(self) -> tuple[str, ...]:
        return ()

    def resolve_priors(self, data: Sequences | None, axes: Axes, prefix: str = "") -> Self:
        mapping = ProcessMapping.from_processes(axes["state"], self.processes)
        mappings = tuple(map(mapping.select_process, range(len(self.children))))
        resolved = super().resolve_priors(data, axes, prefix)
        return resolved._replace(_mappings=mappings, member_states=mapping.process_states)

    def _expand_states(self, index: int, array: Floats) -> Floats:
        return self._mappings[index].expand_to_trellis(array)

    def _sum_weights(self, index: int, weights: Floats) -> Floats:
        return self._mappings[index].sum_by_state(weights)

    def _map_states(self, index: int, states: Integers) -> Integers:
        return self._mappings[index].map_paths(states)

    def permute_states(self, draws: Draws, processes: Integers, states: Integers) -> Draws:
        for index, child in enumerate(self.children):
            draws = child.parameters.permute_states(draws, states[:, index])
        return draws


class _AdditiveBlock(
    SufficientStatistics[DensityStatistics],
    ConjugateUpdates[DensityStatistics],
    CustomMaximization[DensityStatistics],
    CustomGibbsStep[DensityStatistics],
    CustomStateAxes,
):
    """The family's parameters, all shared, and `effect`. The means are linear in two of them."""

    # Set by `AdditiveEmission.resolve_priors`.
    design: Floats  # (joint states, 1 + effects): the terms that each mean includes
    joint_block: ParameterBlock  # the family's parameters, with one `mu` for each joint state

    def __init__(self, settings: Mapping[str, Setting]) -> None:
        self.settings = settings

    def get_renamed_axes(self, parameter: Parameter, states: tuple[Hashable, ...]) -> Axes | None:
        return parameter.axes | {"level": states[1:]} if parameter.name == "effect" else None

    def compute_joint_means(self, draws: Draws) -> Draws:
        """Return `draws` with `mu` replaced by the (B, joint states) means."""
        return draws | {"mu": _stack_terms(draws) @ self.design.T}

    def compute_expected_log_density(self, draws: Draws, statistics: DensityStatistics) -> Floats:
        joint_draws = self.compute_joint_means(draws)
        return self.joint_block.compute_expected_log_density(joint_draws, statistics)

    def get_conjugate_update(
        self, name: str, draws: Draws, statistics: DensityStatistics
    ) -> LikelihoodStatistics | None:
        """For `mu` and `effect`, return the likelihood of the joint means if it is Normal."""
        is_linear = name in _LINEAR_NAMES
        update = self.joint_block.get_conjugate_update(
            "mu" if is_linear else name, self.compute_joint_means(draws), statistics
        )
        return None if is_linear and update and update.conjugate is not priors.Normal else update

    def maximize_parameters(
        self, parameters: Parameters, draws: Draws, statistics: DensityStatistics
    ) -> Draws:
        draws, remaining = self._update_linear_terms(parameters, draws, statistics, None)
        return run_default_m_step(self, parameters, draws, statistics, remaining)

    def resample_parameters(
        self,
        parameters: Parameters,
        draws: Draws,
        statistics: DensityStatistics,
        rng: np.random.Generator,
    ) -> Draws:
        draws, remaining = self._update_linear_terms(parameters, draws, statistics, rng)
        return run_default_gibbs_step(self, parameters, draws, statistics, rng, remaining)

    def _update_linear_terms(
        self,
        parameters: Parameters,
        draws: Draws,
        statistics: DensityStatistics,
        rng: np.random.Generator | None,
    ) -> tuple[Draws, set[str]]:
        """Update `mu` and `effect` jointly if conjugate. Also return the names still to update."""
        likelihood = self.get_conjugate_update("mu", draws, statistics)
        linear = select_free_parameters(self, parameters, _LINEAR_NAMES)
        linear = [parameter for parameter in linear if parameter.is_conjugate_to(likelihood)]
        if likelihood is None or not linear:
            return draws, set(self.parameters)
        names = [parameter.name for parameter in linear]
        term_names = np.array(["mu", *["effect"] * (self.design.shape[1] - 1)])
        is_free = np.isin(term_names, names)
        prior_a, prior_b = _concatenate_normal_priors(linear)
        # Solving for the change leaves a term unchanged if the data does not identify it.
        terms, design = _stack_terms(draws), self.design[:, is_free]
        precision = design.T @ (likelihood.a[..., None] * design) + np.diag(prior_a)
        gradient = (likelihood.b - likelihood.a * (terms @ self.design.T)) @ design
        gradient += prior_b - prior_a * terms[:, is_free]
        if rng is None:
            inverse = np.linalg.pinv(np.nan_to_num(precision, posinf=0.0), 1e-12, hermitian=True)
            terms[:, is_free] += (inverse @ gradient[..., None])[..., 0]
        else:
            terms[:, is_free] += priors.Normal.sample_natural(rng, precision, gradient)
        updated = {
            p.name: terms[:, term_names == p.name].reshape(-1, *p.value.shape) for p in linear
        }
        return draws | updated, self.parameters.keys() - names


def _stack_terms(draws: Draws) -> Floats:
    """Return `mu` and the flattened `effect` as (B, 1 + effects)."""
    return np.column_stack([draws["mu"], draws["effect"].reshape(len(draws["effect"]), -1)])


def _concatenate_normal_priors(parameters: list[Parameter]) -> tuple[Floats, Floats]:
    """Return the natural parameters of the Normal priors of all entries of `parameters`."""
    pairs = [
        p.compute_posterior(LikelihoodStatistics(priors.Normal, *np.zeros((2, *p.value.shape))))
        for p in parameters
    ]
    a, b = (np.concatenate([x.ravel() for x in arrays]) for arrays in zip(*pairs, strict=True))
    return a, b


def _reshape_effect_setting(setting: Setting, axes: Axes) -> Setting:
    """Return the setting of `effect`. With two states, a vector is indexed by the process."""
    if len(axes["level"]) > 1:
        return setting
    if isinstance(setting, np.ndarray) and setting.ndim == 1:
        return align_to_axes("effect", setting, {"process": axes["process"]})[:, None]
    if not isinstance(setting, Prior):
        return setting
    columns = {key: x[:, None] for key, x in setting.arguments.items() if np.ndim(x) == 1}
    center = setting.get_center()
    if not columns and np.ndim(center) == 1 and np.size(center) > 1:
        n_processes = len(axes["process"])
        raise ValueError(f"give the parameters of the prior of effect shape ({n_processes}, 1)")
    return setting.replace_arguments(columns) if columns else setting


def _is_additive(family: Family) -> bool:
    """Return whether `family` is univariate, has constant parameters, and `mu` can be a sum."""
    if family.multivariate or isinstance(family, LaggedFamily) or family.zero_mass is not False:
        return False
    if "effect" in family.settings or any(map(is_formula, family.settings.values())):
        return False
    return family.domains.get("mu") in _ADDITIVE_DOMAINS


class AdditiveEmission(CompositeEmission[EncodedData], AdditiveEffects):
    """A family under `Factorial`: its mean is `mu` plus the `effect` of each process's state."""

    children: tuple[_AdditiveBlock]
    _joint: FamilyEmission  # set by `resolve_priors`; evaluates the family in each joint state

    def __init__(
        self, emission: Family | Emission, processes: tuple[Hashable, ...], effect: Setting
    ) -> None:
        if isinstance(emission, AdditiveEmission):
            emission = emission.family
        family = get_declaration(emission) if isinstance(emission, Emission) else emission
        if not isinstance(family, Family) or not _is_additive(family):
            raise TypeError(
                "the effects of Factorial are added to the mean `mu` of one column, so emission "
                "must be one univariate family with a real or positive `mu` and without formulas, "
                "lags, zero_mass or a parameter `effect`, like bh.Normal(), bh.StudentT() or "
                f"bh.Poisson(), got {emission!r:.80}"
            )
        self._family = replace(family, shared=tuple(family.settings))
        self.processes = tuple(processes)
        self.children = (_AdditiveBlock({**family.settings, "effect": effect}),)

    @property
    def family(self) -> Family:
        """The family with its current settings. All its parameters are shared."""
        settings = self.children[0].settings
        return replace(
            self._family, settings={name: settings[name] for name in self._family.domains}
        )

    def __repr__(self) -> str:
        return repr(replace(self.family, shared=()))

    @property
    def variables(self) -> list[ObservedVariable]:
        return self._joint.variables

    def describe_variables(self, prefix: str = "") -> list[Description]:
        description = describe_family(replace(self.family, shared=()), prefix)
        arguments = [
            "mu + each process's effect" if name == "mu" else name for name in description.arguments
        ]
        effect_line = format_setting("effect", self.children[0].settings["effect"])
        lines = [*description.parameter_lines, effect_line]
        return [description._replace(arguments=arguments, parameter_lines=lines)]

    # Priors

    def _build_effect_prior(self, data: Sequences | None) -> Prior | None:
        y = np.empty(0) if data is None else self._family.read_values(data)
        if not len(y := y[~np.isnan(y)]):
            return None
        data_range = float(np.ptp(y) or abs(y[0]) or 1.0)
        if self._family.domains["mu"] != "real":
            return build_diffuse_prior(data_range / 2)
        return priors.Normal(np.array(0.0), np.array(data_range), from_data=True)

    def resolve_priors(self, data: Sequences | None, axes: Axes, prefix: str = "") -> Self:
        base = create_family_emission(self.family).resolve_priors(data, axes)
        effect_axes = {"process": self.processes, "level": axes["state"][1:]}
        setting = _reshape_effect_setting(self.children[0].settings["effect"], effect_axes)
        effect = Parameter.from_setting(
            "effect",
            base.family.domains["mu"],
            effect_axes,
            setting,
            self._build_effect_prior(data),
        )
        mapping = ProcessMapping.from_processes(axes["state"], self.processes)
        n_joint = mapping.n_trellis_states
        indicators = mapping.membership.reshape(n_joint, len(self.processes), -1)[..., 1:]
        joint_mean = dataclasses.replace(base.parameters["mu"], prior=None)
        joint_block = replace(
            base.block,
            axes={"state": tuple(range(n_joint))},
            shared=tuple(name for name in base.block.shared if name != "mu"),
            parameters=Parameters(base.parameters | {"mu": joint_mean}),
        )
        effect_setting = effect.prior or align_to_axes("effect", setting, effect_axes)
        block = replace(
            self.children[0],
            settings={**base.block.settings, "effect": effect_setting},
            parameters=Parameters.from_parameters(*base.parameters.values(), effect),
            design=np.column_stack([np.ones(n_joint), indicators.reshape(n_joint, -1)]),
            joint_block=joint_block,
        )
        joint = replace(base, children=(joint_block,), parameters=joint_block.parameters)
        return self._replace_children(block, _family=base.family, _joint=joint)

    # Evaluation and inference are those of the family, at the joint states' means.

    def _compute_means(self, draws: Draws) -> Draws:
        return self.children[0].compute_joint_means(draws)

    def encode_data(self, data: Sequences) -> EncodedData:
        return self._joint.encode_data(data)

    def compute_log_density(self, draws: Draws, encoded: EncodedData) -> Floats:
        return self._joint.compute_log_density(self._compute_means(draws), encoded)

    def compute_cdf(self, draws: Draws, encoded: EncodedData) -> CdfPair:
        return self._joint.compute_cdf(self._compute_means(draws), encoded)

    def sample_observations(
        self, draws: Draws, states: Integers, data: Sequences, rng: np.random.Generator
    ) -> Floats:
        return self._joint.sample_observations(self._compute_means(draws), states, data, rng)

    def build_distribution(
        self, tensors: Mapping[str, Tensor], data: Sequences, n_states: int | None = None
    ) -> list[Distribution]:
        effects = (self.children[0].design[:, 1:] * tensors["effect"].ravel()).sum(axis=1)
        return self._joint.build_distribution({**tensors, "mu": tensors["mu"] + effects}, data)

    def compute_statistics(
        self, draws: Draws, encoded: EncodedData, weights: Floats
    ) -> ChildStatistics:
        return self._joint.compute_statistics(self._compute_means(draws), encoded, weights)

    def compute_features(self, encoded: EncodedData) -> Floats:
        return self._joint.compute_features(encoded)

    def find_degenerate_draws(self, draws: Draws, encoded: EncodedData) -> Booleans:
        return self._joint.find_degenerate_draws(self._compute_means(draws), encoded)

    # Label switching

    @property
    def symmetric_parameters(self) -> tuple[str, ...]:
        """`mu` and `effect`, if their default priors leave the reference state arbitrary."""
        linear_priors = (self.parameters[name].prior for name in _LINEAR_NAMES)
        are_defaults = all(prior is not None and prior.from_data for prior in linear_priors)
        return _LINEAR_NAMES if are_defaults and self._family.domains["mu"] == "real" else ()

    def relabel_effects(self, parameters: Parameters, states: AxisLabels) -> Parameters | None:
        if "effect" not in parameters:
            return None
        parameters = parameters.rename_states(states)
        effect = parameters["effect"]
        parameters["effect"] = replace(effect, axes=effect.axes | {"level": states[1:]})
        return parameters

    def get_effects(self, draws: Draws) -> Floats:
        return np.pad(draws["effect"], ((0, 0), (0, 0), (1, 0)))

    def permute_states(self, draws: Draws, processes: Integers, states: Integers) -> Draws:
        effects = permute_processes(self.get_effects(draws), processes, states)
        mu = draws["mu"] + effects[..., 0].sum(axis=1)
        return draws | {"mu": mu, "effect": effects[..., 1:] - effects[..., :1]}


def build_process_emission(
    emission: Emission, processes: AxisLabels, effect: Setting, *, is_additive: bool
) -> AdditiveEmission | PerProcessColumns:
    """Return `emission` with the effects of `processes` added, or with one process per column."""
    if is_additive:
        if isinstance(emission, AdditiveEmission) and emission.processes == processes:
            return emission
        return AdditiveEmission(emission, processes, effect)
    if not isinstance(emission, IndependentColumns):
        raise TypeError(
            "Coupled has one process for each column, so emission must be {column: family}, got "
            f"{emission!r:.80}"
        )
    return PerProcessColumns(dict(zip(emission.keys, emission.children, strict=True)))
