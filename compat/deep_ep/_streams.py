"""Runs calls on the caller's stream, or beside it on a communication stream."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from typing_extensions import TypeVarTuple, Unpack

from deep_ep.utils.event import Event, EventHandle, EventOverlap
from expertway import Pending

Results = TypeVarTuple("Results")


def wait_for(event: Event | None) -> bool:
    """Makes the current stream wait for either kind of event. False if there is none."""
    mark = event.event if isinstance(event, EventOverlap) else event
    if mark is not None:
        mark.current_stream_wait()
    return mark is not None


def _record_stream(value: Any, stream: Any) -> None:
    """Keeps the allocator from reusing any memory in `value` while `stream` still works on it."""
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            _record_stream(item, stream)
    elif hasattr(value, "record_stream") and (not isinstance(value, Tensor) or value.is_cuda):
        value.record_stream(stream)


class Streams:
    """A buffer's communication stream. On the CPU every call has finished when it returns."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._api: Any = torch.cuda if self._on_gpu else torch.cpu
        self._hold_inputs = os.environ.get("EP_AVOID_RECORD_STREAM", "0") not in ("", "0")
        self.comm = self._api.Stream(device, priority=-1) if self._on_gpu else self._api.Stream()

    def run(
        self,
        call: Callable[..., tuple[Unpack[Results]]],
        arguments: tuple[Any, ...],
        previous_event: Event | None,
        asynchronous: bool,
    ) -> tuple[Unpack[Results], EventOverlap]:
        """Returns the tuple `call(*arguments)` followed by the call's event."""
        if not asynchronous:
            if previous_event is not None:
                wait_for(previous_event)
            return (*call(*arguments), EventOverlap())
        caller = self._api.current_stream(self._device)
        with self.on_comm():
            if not wait_for(previous_event):
                self.comm.wait_stream(caller)
            results = call(*arguments)
            done = EventHandle(arguments if self._hold_inputs else ())
        if not self._hold_inputs:
            self.share(arguments, self.comm)
        self.share(results, caller)
        return (*results, EventOverlap(done))

    def start(
        self, call: Callable[..., None], arguments: tuple[Any, ...], previous_event: Event | None = None
    ) -> EventOverlap:
        """An asynchronous call that works in place."""

        def without_results(*given: Any) -> tuple[()]:
            call(*given)
            return ()

        return self.run(without_results, arguments, previous_event, True)[0]

    def on_comm(self) -> AbstractContextManager[None]:
        """Makes the communication stream the current one."""
        context: AbstractContextManager[None] = self._api.stream(self.comm)
        return context

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Runs the block on the communication stream, after the current one, which then waits for it."""
        caller = self._api.current_stream(self._device)
        self.comm.wait_stream(caller)
        with self.on_comm():
            yield
        caller.wait_stream(self.comm)

    def share(self, value: Any, stream: Any = None) -> None:
        """Declares that a stream, by default the current one, uses the tensors and handles in `value`."""
        if self._on_gpu:
            _record_stream(value, stream or self._api.current_stream(self._device))

    def finish(self, pending: Pending[Any], as_hook: bool) -> tuple[EventOverlap, Callable[[], None] | None]:
        """Arranges the receive half of a call sent on the current stream: by a hook, or on the communication stream.

        The event holds the call's tensors, because `record_stream` would keep a graph from ever reusing their memory.
        """
        if pending.reads_input:  # The caller may overwrite its rows once we return.
            pending.receive()
        caller = self._api.current_stream(self._device)
        if as_hook:

            def hook() -> None:
                with self._api.stream(caller):
                    pending.receive()

            return EventOverlap(), hook
        self.comm.wait_stream(caller)
        with self.on_comm():
            pending.receive()
            return EventOverlap(EventHandle(pending)), None

    def synchronize(self) -> None:
        self._api.synchronize(self._device)
