"""Small random models of transformers' real classes."""

import torch
import transformers

VOCABULARY = 32
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "initializer_range": 0.2,  # Large enough for the experts to matter.
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
# Each has 8 experts, which three ranks cannot divide evenly.
FAMILIES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 24, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 8},
    "olmoe": {"num_experts": 8},
    "deepseek_v3": {
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "moe_intermediate_size": 24,
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8),
    },
}


def small_model(family):
    """The same on every call. Its experts run in transformers' plain loop, which shares no code with ours."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def train(model, batches, learning_rate, clip):
    """Returns each step's loss."""
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    losses = []
    for batch in batches:
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        clip(model)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def train_alone(model, batches, learning_rate):
    return train(model.train(), batches, learning_rate, lambda _: torch.nn.utils.clip_grad_norm_(model.parameters(), 1))
