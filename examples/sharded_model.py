"""The start-up that generate.py and train.py share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import expertway
import expertway.nn
from expertway.launch import use_device


@contextmanager
def sharded_model(checkpoint: str, dtype: torch.dtype | str) -> Iterator[tuple[Any, Any]]:
    """Joins torchrun's ranks, and yields the model, with this rank's experts, and its tokenizer."""
    if not dist.is_torchelastic_launched():
        raise SystemExit("start this program with torchrun")
    on_gpu = expertway.built_with_cuda() and torch.cuda.is_available()
    device = use_device("cuda" if on_gpu else "cpu", int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
    with expertway.nn.shard_experts(model, device=device):
        yield model, tokenizer
    dist.destroy_process_group()
