"""Positions in a stream that other streams can wait for."""

from collections.abc import Callable
from typing import Any

import torch
from typing_extensions import Self


class EventHandle:
    """Marks the present position of the current stream, and keeps `held` alive."""

    def __init__(self, held: object = None) -> None:
        self._held = held
        # Until CUDA is initialised there is no GPU work to wait for.
        on_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        self._event = torch.cuda.current_stream().record_event() if on_gpu else None

    def current_stream_wait(self) -> None:
        """Does not block the host."""
        if self._event is not None:
            self._event.wait()


class EventOverlap:
    """The end of a call. `event` is None if the call was not asynchronous. A `with` block waits as it exits."""

    # Defaults of the class, because every call makes one of these.
    hook_after_wait: Callable[[], Any] | None = None
    _release_on_exit = False

    def __init__(self, event: EventHandle | None = None, extra_tensors: object = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Makes the current stream wait, then runs the hook, if one is pending, and returns its result."""
        if self.event is None:
            raise AssertionError("there is no event to wait for: the call was synchronous, or the event was released")
        self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        result = None if hook is None else hook()
        if release_handle:
            self.event = None
        return result

    def wait(self) -> Any:
        return self.current_stream_wait()

    def register_hook_after_wait(self, hook_after_wait: Callable[[], Any]) -> None:
        if self.hook_after_wait is not None:
            raise AssertionError("this event already has a hook that has not run")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> Self:
        self._release_on_exit = release_handle
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        release, self._release_on_exit = self._release_on_exit, False
        if self.event is not None:
            self.current_stream_wait(release)


Event = EventHandle | EventOverlap
