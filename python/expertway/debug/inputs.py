"""Input rows that a receive half may still read."""

from torch import Tensor

from expertway.debug.checksums import of_rows
from expertway.debug.findings import Call, CorruptionError, first_of, row_name


class LentRows:
    """Remembers some rows of a tensor as they were at the send half. `sources` and `tokens` have an entry for each."""

    def __init__(self, name: str, tensor: Tensor, rows: Tensor, sources: Tensor, tokens: Tensor) -> None:
        self._name, self._tensor = name, tensor
        self._rows, order = rows.sort()
        self._sources, self._tokens = sources[order], tokens[order]
        self._checksums = of_rows(tensor, self._rows)

    def change(self, call: Call) -> CorruptionError | None:
        index = first_of(of_rows(self._tensor, self._rows) != self._checksums)
        if index is None:
            return None
        row, source, token = (int(each[index]) for each in (self._rows, self._sources, self._tokens))
        return call.error(
            f"{row_name(self._name, row, self._tensor)}, token {token} of rank {source}, was changed between the send "
            "and the receive half, although reads_input is true",
            row,
            source,
            token,
        )
