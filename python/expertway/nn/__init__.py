"""Mixture-of-experts layers whose experts are spread over the ranks of an exchange."""

from expertway.nn.experts import Experts
from expertway.nn.huggingface import save_pretrained, shard_experts
from expertway.nn.moe import MoE
from expertway.nn.rebalancing import Imbalance, add_spare_slots, fixed_weights, rebalance
from expertway.nn.state import full_state_dict
from expertway.nn.training import clip_grad_norm_, data_parallel
from expertway.nn.uneven import uneven_steps

__all__ = [
    "Experts",
    "Imbalance",
    "MoE",
    "add_spare_slots",
    "clip_grad_norm_",
    "data_parallel",
    "fixed_weights",
    "full_state_dict",
    "rebalance",
    "save_pretrained",
    "shard_experts",
    "uneven_steps",
]
