"""The choices of this rank's experts that a routing lists."""

from typing import NamedTuple

from torch import Tensor

from expertway._native import Routing
from expertway.routing import routes


class Choices(NamedTuple):
    """Ordered by source, token and column. All int64."""

    source: Tensor
    token: Tensor
    column: Tensor
    row: Tensor

    @classmethod
    def of(cls, routing: Routing) -> "Choices":
        source, token, rows = routes(routing)
        index, column = (rows >= 0).nonzero(as_tuple=True)
        return cls(source[index], token[index], column, rows[index, column])

    def keys(self) -> Tensor:
        return self.source << 40 | self.token << 8 | self.column
