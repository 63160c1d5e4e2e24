"""Continues prompts with a transformers MoE model whose experts are spread over the ranks.

torchrun --nproc-per-node 4 examples/generate.py CHECKPOINT "First prompt" "Second prompt" ...
"""

import argparse

import torch.distributed as dist

import expertway.nn
from sharded_model import sharded_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("prompts", nargs="+", help="dealt to the ranks in turn")
    parser.add_argument("--new-tokens", type=int, default=64, help="at most; default: 64")
    args = parser.parse_args()
    if args.new_tokens < 1:
        parser.error(f"--new-tokens is {args.new_tokens}; expected at least 1")

    with sharded_model(args.checkpoint, "auto") as (model, tokenizer), expertway.nn.uneven_steps(model):
        for prompt in args.prompts[dist.get_rank() :: dist.get_world_size()]:
            inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False).to(model.device)
            (tokens,) = model.generate(**inputs, max_new_tokens=args.new_tokens)
            # One write, so that the ranks' lines do not mix.
            print(f"rank {dist.get_rank()}: {tokenizer.decode(tokens, skip_special_tokens=True)}\n", end="", flush=True)


if __name__ == "__main__":
    main()
