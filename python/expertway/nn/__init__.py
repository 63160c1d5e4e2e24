"""Mixture-of-experts layers whose experts are spread over the ranks of an exchange."""

from expertway.nn.experts import Experts
from expertway.nn.huggingface import save_pretrained, shard_experts
from expertway.nn.moe import MoE
from expertway.nn.state import full_state_dict
from expertway.nn.training import clip_grad_norm_, data_parallel
from expertway.nn.uneven import uneven_steps

__all__ = [
    "Experts",
    "MoE",
    "clip_grad_norm_",
    "data_parallel",
    "full_state_dict",
    "save_pretrained",
    "shard_experts",
    "uneven_steps",
]
