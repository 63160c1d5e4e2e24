"""Makes dispatch and combine differentiable: `eager` for ordinary calls, and `compiled` under torch.compile."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from expertway._native import PendingBatch, PendingTensor
from expertway.autograd import eager
from expertway.batch import Batch
from expertway.options import CombineOptions, DispatchOptions

if TYPE_CHECKING:
    from expertway.exchange import Exchange


class Calls(Protocol):
    """A send half returns the call in flight, and the function that turns its result into the caller's."""

    def dispatch(
        self, exchange: "Exchange", x: Tensor, route: Any, weights: Tensor | None, options: DispatchOptions
    ) -> Batch: ...
    def combine(self, exchange: "Exchange", y: Tensor, batch: Any, options: CombineOptions) -> Tensor: ...
    def send_dispatch(
        self, exchange: "Exchange", x: Tensor, route: Any, weights: Tensor | None, options: DispatchOptions
    ) -> tuple[PendingBatch, Callable[[Any], Batch]]: ...
    def send_combine(
        self, exchange: "Exchange", y: Tensor, batch: Any, options: CombineOptions
    ) -> tuple[PendingTensor, Callable[[Tensor], Tensor]]: ...


def calls() -> Calls:
    """The module whose functions make an exchange's calls at this moment."""
    if is_dynamo_compiling():
        # It loads the compiler, which takes seconds that other programs need not spend.
        from expertway.autograd import compiled

        return compiled
    return eager
