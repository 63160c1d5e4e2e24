"""Inference in which ranks run the model different numbers of times."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from expertway._native import InvalidArgumentError
from expertway.nn.experts import Experts
from expertway.nn.rebalancing import fixed_weights
from expertway.nn.sharding import layers_of


@contextmanager
def uneven_steps(model: nn.Module) -> Iterator[None]:
    """Collective. Within it, a rank runs the model as often as it likes, or not at all, without gradients.

    A rank that reaches the end of the block lends its experts to the others until all have reached it.
    """
    layers = layers_of(model)
    order = _LayerOrder(layers)
    with torch.no_grad(), fixed_weights(model):
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(order.check, with_kwargs=True))
            yield
        if order.next != 0:
            raise InvalidArgumentError(f"the last step ran only {order.next} of the model's {len(layers)} MoE layers")
        while layers[0].serve_peers():
            for layer in layers[1:]:
                layer.serve_peers()


class _LayerOrder:
    """Idle ranks run the layers in turn until a step has no tokens, so busy ranks are held to the same rules."""

    def __init__(self, layers: list[Experts]) -> None:
        self._layers = layers
        self.next = 0

    def check(self, layer: Experts, arguments: tuple[Tensor, ...], keywords: dict[str, Any]) -> None:
        if layer is not self._layers[self.next]:
            raise InvalidArgumentError(
                f"MoE layer {self._layers.index(layer)} ran in place of layer {self.next}; within uneven_steps a step "
                "runs each once, in the order of model.modules()"
            )
        if self.next == 0 and len(arguments[0] if arguments else keywords["x"]) == 0:
            raise InvalidArgumentError("a step has no tokens; within uneven_steps a rank without any skips the step")
        self.next = (self.next + 1) % len(self._layers)
