"""What stands for an exchange, a call and a routing in a compiled graph, which holds only numbers and tensors."""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from expertway._native import Error, Routing
from expertway.autograd.backward import Call
from expertway.batch import Batch

if TYPE_CHECKING:
    from expertway.exchange import Exchange

_keys = itertools.count()
_exchanges: "WeakValueDictionary[int, Exchange]" = WeakValueDictionary()


def new_key(exchange: "Exchange") -> int:
    key = next(_keys)
    _exchanges[key] = exchange
    return key


def exchange_of(key: int) -> "Exchange":
    return _exchanges[key]


def blank_ticket() -> Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")


def new_ticket(call: Call, batch: Batch | None = None) -> Tensor:
    """A tensor whose value is the routing's rows, and which keeps the arguments alive.

    Its storage holds them, because autograd saves aliases of a tensor.
    """
    ticket = blank_ticket().fill_(call.routing.rows)
    vars(ticket.untyped_storage()).update(expertway_call=call, expertway_batch=batch)
    return ticket


def call_of(ticket: Tensor) -> Call:
    call: Call | None = vars(ticket.untyped_storage()).get("expertway_call")
    if call is None:
        raise Error("a compiled call's routing was lost in a copy; saved-tensor hooks must not copy CPU tensors")
    return call


def take_batch(ticket: Tensor) -> Batch:
    batch: Batch = vars(ticket.untyped_storage()).pop("expertway_batch")
    return batch


@dataclass(eq=False)
class TracedRouting:
    """The routing of a compiled dispatch. Reading any other field of `Routing` breaks the graph."""

    ticket: Tensor
    counts: Tensor
    offsets: Tensor
    ends: Tensor
    layout: str
    local_experts: int
    tokens: int
    topk: int
    id_type: torch.dtype
    rows: int
    weighted: bool

    def __getattr__(self, name: str) -> Any:
        if not hasattr(Routing, name) or name.startswith("_"):
            raise AttributeError(f"a routing has no attribute {name!r}")
        return _native_field(self.ticket, name)


@_disable_dynamo  # Unlike torch.compiler.disable, it loads the compiler only when it is called.
def _native_field(ticket: Tensor, name: str) -> Any:
    return getattr(call_of(ticket).routing, name)
