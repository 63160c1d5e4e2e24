from collections.abc import Iterable
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from expertway import _native
from expertway.transfers.peers import PeerOptions, Peers


class Pipeline(Peers[_native.Pipeline]):
    """Passes tensors between pairs of ranks, in order. Only the two ranks of a pair take part in its calls.

    Args:
        max_bytes: Of a tensor.
        in_flight: Tensors that one rank can send to another before that receives any.
        peers: Two ranks are linked if either lists the other. None lists all. Each link takes memory.
    """

    def __init__(
        self,
        group: Any = None,
        *,
        max_bytes: int,
        in_flight: int = 2,
        peers: Iterable[int] | None = None,
        **options: Unpack[PeerOptions],
    ) -> None:
        super().__init__(
            _native.Pipeline, lambda: (max_bytes, in_flight, None if peers is None else list(peers)), group, **options
        )

    def send(self, tensor: Tensor, peer: int) -> None:
        """Later work on the current stream may overwrite the tensor."""
        if isinstance(tensor, Tensor):
            tensor = tensor.resolve_conj().resolve_neg().contiguous()
        self._native.send(tensor, peer)

    def receive(self, out: Tensor, peer: int) -> Tensor:
        """Fills and returns `out`, which is contiguous and has as many bytes as the tensor that was sent."""
        self._native.receive(out, peer)
        return out
