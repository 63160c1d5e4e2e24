"""Buffers that have an exchange."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from deep_ep.buffers.base import BufferBase, Device, Part, Runtime
from expertway import Exchange, InvalidArgumentError, Routing
from expertway.transfers.peers import PeerOptions, Peers

Native = TypeVar("Native", bound=Peers[Any])

# For a buffer whose exchange carries only barriers, which pipelines lack and tables run on the host.
BARRIER_WINDOW_BYTES = 2 << 20


class ExchangeRuntime(Runtime):
    lb_storage: Tensor | None = None
    """uint8: the memory of an `EPBuffer`'s redundant experts."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange)
        self.exchange = exchange


class ExchangingBuffer(BufferBase):
    runtime: ExchangeRuntime | None

    def __init__(
        self,
        group: Any,
        explicitly_destroy: bool,
        device: Device,
        timeout: float,
        window_bytes: int,
        mode: Literal["direct"] | None = None,
        carry_on: bool = False,
    ) -> None:
        super().__init__(explicitly_destroy)
        # It has no fixed shape, so every mode and size can share it, and the first call can be captured.
        # DeepEP's callers make the backward calls themselves.
        self._exchange = Exchange(
            group,
            device=device,
            timeout=timeout,
            window_bytes=window_bytes,
            mode=mode,
            autograd=False,
            carry_on=carry_on,
        )
        self._open(group, ExchangeRuntime(self._exchange))
        self._peer_options: PeerOptions = {"device": self._device, "timeout": timeout}

    def _memory(self) -> list[str]:
        exchange = self._exchange
        network = [f"network buffers of {exchange.network_bytes} bytes"] if exchange.network_bytes else []
        return [f"a window of {exchange.window_bytes} bytes", *network, *super()._memory()]

    def _close(self) -> None:
        self._exchange.close()
        super()._close()

    def _meeting_place(self, group_index: int) -> Exchange:
        if group_index:
            raise InvalidArgumentError(f"context_idx is {group_index}, but the buffer has one group")
        return self._exchange

    def _replace_part(self, name: str, create: Callable[[], Native], memory: str) -> Native:
        """Collective. The barrier drains the old part, and has a deadline, which the group's all-gather may lack."""
        self._barrier(wait_comm_stream=False, with_cpu_sync=True)
        if name in self._parts:
            self._parts.pop(name).native.close()
        native = create()
        self._parts[name] = Part(native, memory)
        return native

    def _weights_for(self, routing: Routing) -> Tensor:
        """Room for the weights that a combine brings home."""
        return torch.empty((routing.tokens, routing.topk), dtype=torch.float32, device=self._exchange.device)
