"""What all buffers share: an exchange, a communication stream and their lifetime."""

from typing import Any, Literal

import torch
from torch import Tensor

from deep_ep._domains import Domains, remember
from deep_ep._streams import Streams
from expertway import Exchange, Routing

Device = torch.device | str | int | None


class Runtime:
    """Answers what callers ask of DeepEP's native buffer."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange

    def is_available(self) -> bool:
        return True

    def get_num_rdma_ranks(self) -> int:
        return max(self.exchange.nodes) + 1

    def get_rdma_rank(self) -> int:
        return self.exchange.nodes[self.exchange.rank]

    def get_local_device_id(self) -> int:
        """-1 on the CPU."""
        device = self.exchange.device
        return device.index if device.type == "cuda" else -1


class BufferBase:
    allow_hybrid_mode = True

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
        self.group = group
        self.explicitly_destroy = explicitly_destroy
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
        self._domains = remember(group, Domains(self._exchange.nodes, self._exchange.rank))
        self._streams = Streams(self._exchange.device)
        self.runtime: Runtime | None = Runtime(self._exchange)

    @property
    def main_context(self) -> Runtime | None:
        return self.runtime

    def destroy(self) -> None:
        """Frees the window once this device's work has run. It is optional, repeatable, and waits for no peer."""
        if self.runtime is not None:
            self._streams.synchronize()
            self._exchange.close()
            self.runtime = None

    def get_comm_stream(self) -> Any:
        """The stream of asynchronous calls."""
        return self._streams.comm

    def print_memory_usage(self) -> None:
        exchange = self._exchange
        network = f" and network buffers of {exchange.network_bytes} bytes" if exchange.network_bytes else ""
        print(f"{type(self).__name__}: a window of {exchange.window_bytes} bytes{network} on {exchange.device}")

    def _barrier(self, with_cpu_sync: bool) -> None:
        if with_cpu_sync:
            self._streams.synchronize()
        self._exchange.barrier()
        if with_cpu_sync:
            self._exchange.synchronize()

    def _weights_for(self, routing: Routing) -> Tensor:
        """Room for the weights that a combine brings home."""
        return torch.empty((routing.tokens, routing.topk), dtype=torch.float32, device=self._exchange.device)
