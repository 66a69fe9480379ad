"""A module's features: their names, and the width of each one's output."""

from collections import Counter
from collections.abc import Collection, Sequence
from difflib import get_close_matches

from torch.compiler import is_dynamo_compiling

from kernelgen.tables.options import AnyTable


class Features:
    """One that has no name of its own goes by its table's, which another may then go by too."""

    def __init__(
        self,
        tables: Sequence[AnyTable],
        feature_tables: Sequence[int],
        names: Sequence[str] | None,
        pooling: str,
        has_variable_batches: bool,
    ) -> None:
        self.names = tuple(names or (str(tables[index].name) for index in feature_tables))
        self.widths = tuple(tables[index].dim for index in feature_tables)
        self.pools, self.has_variable_batches = pooling != "none", has_variable_batches
        self._shared = [name for name, count in Counter(self.names).items() if count > 1]

    def check_names(self) -> None:
        if self._shared:
            raise ValueError(
                f"the name {self._shared[0]!r} is ambiguous, since several features share that "
                "table. Name each one, with feature_tables={feature's name: its table, ...}"
            )

    def positions_in(self, keys: Sequence[str]) -> list[int]:
        """Other keys are passed over, since one batch may serve several modules."""
        positions = {key: at for at, key in enumerate(keys)}
        for name in self.names:
            if name not in positions:
                raise self.missing(name, keys)
            if len(positions) < len(keys) and keys.count(name) > 1:
                raise ValueError(f"feature {name!r} is ambiguous, since the batch has it twice")
        return [positions[name] for name in self.names]

    def missing(self, name: str, keys: Collection[object]) -> ValueError:
        spare = [key for key in keys if key not in self.names]
        return ValueError(
            f"the batch has no feature {name!r}{suggestion(name, spare)}. It has {list(keys)}, "
            f"and the module needs {list(self.names)}"
        )


def suggestion(name: object, others: Collection[object]) -> str:
    if is_dynamo_compiling():  # it cannot trace the search, and would report that instead
        return ""
    plain = {str(other).strip().lower(): other for other in others}
    close = get_close_matches(str(name).strip().lower(), plain, 1)
    return f" (is {plain[close[0]]!r} meant?)" if close else ""
