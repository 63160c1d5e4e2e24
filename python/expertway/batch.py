"""What a dispatch returns."""

from typing import NamedTuple

from torch import Tensor

from expertway._native import Routing


class Batch(NamedTuple):
    """The rows that this rank's experts received. `routing` alone can replay or combine, but has no weights."""

    x: Tensor
    scales: Tensor | None
    weights: Tensor | None
    """float32, one per row; [rows, topk] if compact."""
    ids: Tensor | None
    """Compact only: [rows, topk] local expert ids, and -1 for other ranks' and in unused rows."""
    routing: Routing

    @property
    def counts(self) -> Tensor:
        """int32 [local experts]: the rows of each expert."""
        return self.routing.counts

    @property
    def offsets(self) -> Tensor:
        """int32 [local experts + 1]: each expert's first row, then the end."""
        return self.routing.offsets
