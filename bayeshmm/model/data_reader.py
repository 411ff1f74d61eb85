"""The reading of data for a declared model, and the assignment of columns to its components."""

from collections.abc import Hashable

from bayeshmm.data import DataLike, Sequences, read
from bayeshmm.data.ambiguity import validate_nested_list
from bayeshmm.data.time_axis import validate_row_order
from bayeshmm.data.times import Spacing
from bayeshmm.emissions import Emission, IndependentColumns, get_responses
from bayeshmm.model.protocol import build_sequence_key
from bayeshmm.parameters import get_covariate_columns, get_optional_covariate_columns
from bayeshmm.transitions import LatentChain, set_sequence_key


class DataReader:
    """The roles of the data columns in one model: keys, covariates, responses, or unused."""

    def __init__(
        self, chain: LatentChain, emission: Emission, by: Hashable, time: Hashable, spacing: Spacing
    ) -> None:
        self._by, self._time, self._spacing = by, time, spacing
        self._sequence_key = build_sequence_key(by)
        self._responses = get_responses(emission)
        self._has_column_keys = isinstance(emission, IndependentColumns)
        chain_columns, emission_columns = map(get_covariate_columns, (chain, emission))
        self.covariate_columns = tuple(dict.fromkeys((*chain_columns, *emission_columns)))
        chain_inputs = {*chain_columns, *get_optional_covariate_columns(chain)}
        emission_inputs = {*emission_columns, *get_optional_covariate_columns(emission)}
        self._input_columns = chain_inputs | emission_inputs
        self._non_emission_columns = frozenset({by, time, *chain_inputs} - emission_inputs)

    def read_data(self, data: DataLike, is_sequence_list: bool) -> Sequences:
        """Return `data` as validated sequences. See `DeclaredModel.read_data`."""
        if not is_sequence_list and isinstance(data, (list, tuple)):
            expects_vectors = len(self._responses) > 1 or any(
                response.multivariate and len(response.columns or ()) != 1
                for response in self._responses
            )
            validate_nested_list(data, expects_vectors)
        covariates = () if self._time is None else self.covariate_columns
        sequences = read(
            data, by=self._by, time=self._time, spacing=self._spacing, covariates=covariates
        )
        sequences.key_name = self._sequence_key
        if sequences.named and (unused := self._find_unused_columns(sequences)):
            validate_row_order(sequences, unused, self._spacing)
        return sequences

    def _find_unused_columns(self, data: Sequences) -> list[Hashable]:
        """Return the columns that the model does not read, if it selects its own by name."""
        responses = self._responses
        if len(data.columns) == 1 or not responses or not all(r.by_name for r in responses):
            return []
        modeled = {name for response in responses for name in response.columns or ()}
        if not (data.named or self._has_column_keys) or not modeled.issubset(data.columns):
            return []
        used = modeled | self._input_columns
        return [name for name in data.columns if name not in used]

    def drop_unused_columns(self, data: Sequences) -> Sequences:
        """Return `data` without the columns that no component reads."""
        unused = self._find_unused_columns(data)
        return data.drop_columns(set(unused)) if unused else data

    def select_emission_columns(self, data: Sequences) -> Sequences:
        """Return `data` without the key columns and the covariates that only the chain reads."""
        data, excluded = set_sequence_key(data, self._sequence_key), self._non_emission_columns
        if excluded.isdisjoint(data.columns):
            return data
        return data.get_cached(excluded, lambda: data.drop_columns(excluded))
