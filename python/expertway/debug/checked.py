"""Runs the ordinary calls, and beside each a checking call on a second exchange.

The second exchange, the shadow, leaves the first as it would be without debug mode. Extra calls on the first would
find no room while two are in flight, break a fixed `hidden`, and change its lanes and its traffic.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from expertway import _native
from expertway._native import BadIdError, Error, InvalidArgumentError, MismatchError, Routing
from expertway.debug.combine import CombineCheck
from expertway.debug.dispatch import DispatchCheck
from expertway.debug.findings import Call
from expertway.debug.guards import GuardedAllocations, Guards
from expertway.debug.inputs import LentRows

_Check = DispatchCheck | CombineCheck
_Options = Mapping[str, Any]


class _Unreceived(NamedTuple):
    check: _Check
    allocations: GuardedAllocations
    lent: LentRows | None


class _CheckedPending:
    """Stands in for a `_native.PendingBatch` or `_native.PendingTensor`."""

    def __init__(
        self, owner: "Checked", pending: _native.PendingBatch | _native.PendingTensor, unreceived: _Unreceived
    ) -> None:
        self._owner, self.pending = owner, pending
        self.unreceived: _Unreceived | None = unreceived
        self.result, self.reads_input = pending.result, pending.reads_input

    def receive(self) -> None:
        self._owner._receive(self)


class Checked:
    """Stands in for a `_native.Exchange`. Every call or half has run when it returns, on a GPU too.

    Args:
        exchange: Makes the caller's calls.
        shadow: Makes the checking calls. It has the same ranks and settings, but no fixed `topk` or `hidden`.
        rank: This rank.
        device: That of both exchanges.
    """

    def __init__(self, exchange: _native.Exchange, shadow: _native.Exchange, rank: int, device: torch.device) -> None:
        self.exchange, self.shadow = exchange, shadow
        self._rank, self._device = rank, device
        self._guards = Guards()
        self._calls = 0
        # Keeps both exchanges' calls in one order. A signal handler must get past it, to be refused by the exchange.
        self._lock = threading.RLock()

    def __getattr__(self, name: str) -> Any:
        """The methods that need no checking."""
        return getattr(self.exchange, name)

    def dispatch(self, x: Tensor, route: Tensor | Routing, weights: Tensor | None, options: _Options) -> Any:
        return self._whole("dispatch", DispatchCheck, x, route, weights, options)

    def combine(self, y: Tensor, routing: Routing, weights: Tensor | None, options: _Options) -> Any:
        return self._whole("combine", CombineCheck, y, routing, weights, options)

    def send_dispatch(self, x: Tensor, route: Tensor | Routing, weights: Tensor | None, options: _Options) -> Any:
        return self._send("dispatch", DispatchCheck, x, route, weights, options)

    def send_combine(self, y: Tensor, routing: Routing, weights: Tensor | None, options: _Options) -> Any:
        return self._send("combine", CombineCheck, y, routing, weights, options)

    def check(self) -> None:
        self.exchange.check()
        with self._on_shadow():
            self.shadow.check()
        if not self._capturing():
            with self._lock:
                self._guards.check()

    def synchronize(self) -> None:
        self.exchange.synchronize()
        with self._on_shadow():
            self.shadow.synchronize()
        self.check()

    def close(self) -> None:
        self.exchange.close()
        self.shadow.close()
        self._guards.clear()

    def _whole(self, kind: str, make_check: Callable[..., _Check], *arguments: Any) -> Any:
        with self._lock:
            check, allocations = make_check(self._next_call(kind), *arguments), GuardedAllocations()
            check.prepare()
            result = self._start(kind, arguments, check, allocations)
            self._receive_check(check, allocations, result)
            self._verify(check, result)
            return result

    def _send(self, kind: str, make_check: Callable[..., _Check], *arguments: Any) -> _CheckedPending:
        with self._lock:
            check, allocations = make_check(self._next_call(kind), *arguments), GuardedAllocations()
            pending = self._start(f"send_{kind}", arguments, check, allocations)
            lent = check.lend() if pending.reads_input() else None
            self._wait()
            return _CheckedPending(self, pending, _Unreceived(check, allocations, lent))

    def _receive(self, split: _CheckedPending) -> None:
        with self._lock:
            # A second `receive` only raises the exchange's failure, and does so even after `close`.
            pending, confirm = split.pending, split.pending.receive
            if split.unreceived is None:
                return confirm()
            self._refuse_capture()
            check, allocations, lent = split.unreceived
            change = lent.change(check.call) if lent else None
            check.prepare()
            self._run(pending.receive, allocations, confirm)
            split.unreceived = None
            self._receive_check(check, allocations, pending.result())
            if change:
                raise change
            self._verify(check, pending.result())

    def _next_call(self, kind: str) -> Call:
        self._refuse_capture()
        self.check()
        return Call(kind, self._calls, self._rank)

    def _start(self, method: str, arguments: tuple[Any, ...], check: _Check, allocations: GuardedAllocations) -> Any:
        """The caller's call goes first, so that the shadow sends nothing for one that is refused."""
        result = self._run(lambda: getattr(self.exchange, method)(*arguments), allocations, self.exchange.check)
        self._calls += 1
        with self._on_shadow():
            check.send(self.shadow)
        return result

    def _receive_check(self, check: _Check, allocations: GuardedAllocations, result: Any) -> None:
        self._guards.watch(check.call, allocations, check.outputs(result))
        with self._on_shadow():
            check.receive()
            self._wait()
            check.pending.receive()

    def _verify(self, check: _Check, result: Any) -> None:
        self._guards.check(check.call)
        check.verify(result)

    def _run(self, work: Callable[[], Any], allocations: GuardedAllocations, confirm: Callable[[], None]) -> Any:
        """A step of the caller's call. `confirm` raises if the exchange has failed."""
        try:
            with allocations:
                result = work()
            self._wait()
            confirm()
        except (InvalidArgumentError, TypeError):
            raise
        except (Error, KeyboardInterrupt):
            self._end_shadow()
            raise
        return result

    def _end_shadow(self) -> None:
        """Peers that have finished the failed call wait on the shadow. A bad id ends that wait at once."""
        bad_id = torch.full((1, 1), -2, device=self._device)
        with suppress(Error):
            self.shadow.send_dispatch(bad_id, bad_id, None, {"experts": 1})

    @contextmanager
    def _on_shadow(self) -> Iterator[None]:
        """Gives the exchange's own failure where the shadow's only follows from it."""
        try:
            yield
        except Error as error:
            failure = error
        else:
            return
        # The exchange has accepted the same ids and options, so these come from a peer's `_end_shadow`.
        if isinstance(failure, BadIdError | MismatchError):
            # A rank that has finished a call learns of its failure only in another, for which there may be no room.
            with suppress(InvalidArgumentError):
                self.exchange.barrier()
                self.exchange.synchronize()
            raise Error(f"a call failed on another rank, whose error has the cause. Debug mode saw: {failure}")
        raise type(failure)(f"debug mode's checking call: {failure}")

    def _capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _refuse_capture(self) -> None:
        if self._capturing():
            raise InvalidArgumentError(
                "debug mode waits on the host, which a CUDA graph cannot capture; run eagerly, or turn debug off"
            )

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
