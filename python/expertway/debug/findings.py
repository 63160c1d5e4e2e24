"""How debug mode reports what it finds."""

from typing import NamedTuple

from torch import Tensor

from expertway._native import Error


class CorruptionError(Error):
    """Debug mode found wrong data. Only the rank that found it raises, and the exchange stays usable.

    Attributes:
        row: The first bad row, with slabs counted end to end.
        source: The home rank of that row's token.
        token: The token's index there. Each is None where it is not known.
    """

    def __init__(self, message: str, row: int | None = None, source: int | None = None, token: int | None = None):
        super().__init__(message)
        self.row, self.source, self.token = row, source, token


class Call(NamedTuple):
    """One dispatch or combine of one rank."""

    kind: str
    number: int
    rank: int

    def error(
        self, problem: str, row: int | None = None, source: int | None = None, token: int | None = None
    ) -> CorruptionError:
        return CorruptionError(f"{self.kind} (call {self.number}) on rank {self.rank}: {problem}", row, source, token)


def first_of(bad: Tensor) -> int | None:
    """The index of the first true entry."""
    found = bad.nonzero()
    return int(found[0, 0]) if len(found) else None


def row_name(name: str, row: int, rows: Tensor) -> str:
    """As the caller would index it, if `rows` is [rows, hidden] or [local experts, rows, hidden]."""
    return f"{name}[{row // rows.shape[1]}, {row % rows.shape[1]}]" if rows.dim() == 3 else f"{name}[{row}]"
