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

if TYPE_CHECKING:
    from expertway.exchange import Exchange

_CALL = "_expertway_call"
_keys = itertools.count()
_exchanges: "WeakValueDictionary[int, Exchange]" = WeakValueDictionary()


def new_key(exchange: "Exchange") -> int:
    key = next(_keys)
    _exchanges[key] = exchange
    return key


def exchange_of(key: int) -> "Exchange":
    return _exchanges[key]


def blank_ticket() -> Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


def new_ticket(call: Call) -> Tensor:
    """A tensor that keeps `call` alive. Its storage holds it, because autograd saves aliases of a tensor."""
    ticket = blank_ticket()
    setattr(ticket.untyped_storage(), _CALL, call)
    return ticket


def call_of(ticket: Tensor) -> Call:
    call: Call | None = getattr(ticket.untyped_storage(), _CALL, None)
    if call is None:
        raise Error(
            "a compiled call's routing was lost in a copy; saved-tensor hooks must leave CPU tensors as they are"
        )
    return call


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
