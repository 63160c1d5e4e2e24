"""Trains a transformers MoE model on a text file, with its experts spread over the ranks, and saves it whole.

torchrun --nproc-per-node 4 examples/train.py CHECKPOINT TEXT_FILE OUTPUT_FOLDER
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist

import expertway.nn
from sharded_model import sharded_model


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("output", type=Path, help="the folder for the trained model")
    parser.add_argument("--steps", type=int, default=100, help="default: 100")
    parser.add_argument("--batch", type=int, default=2, help="sequences per rank and step; default: 2")
    parser.add_argument("--length", type=int, default=512, help="tokens per sequence; default: 512")
    parser.add_argument("--learning-rate", type=float, default=1e-5, help="default: 1e-5")
    parser.add_argument("--spare-slots", type=int, default=0, help="per rank, for replicas of busy experts; default: 0")
    parser.add_argument("--rebalance-every", type=int, default=10, help="steps, given spare slots; default: 10")
    args = parser.parse_args()
    for name, least in {"steps": 1, "batch": 1, "length": 2, "spare_slots": 0, "rebalance_every": 1}.items():
        if getattr(args, name) < least:
            parser.error(f"--{name.replace('_', '-')} is {getattr(args, name)}; expected at least {least}")
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    return args


def main() -> None:
    args = parse_arguments()
    # Small updates would be rounded away in BF16, so the parameters are FP32 and a GPU computes under autocast.
    with sharded_model(args.checkpoint, torch.float32) as (model, tokenizer):
        rank, ranks, device = dist.get_rank(), dist.get_world_size(), model.device
        tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8"))["input_ids"])
        if len(tokens) < args.length:
            raise SystemExit(f"{args.text} has {len(tokens)} tokens, but --length is {args.length}")
        sequences = tokens.unfold(0, args.length, args.length)

        if args.spare_slots:
            expertway.nn.add_spare_slots(model, args.spare_slots)
        model.gradient_checkpointing_enable()
        parallel = expertway.nn.data_parallel(model.train())
        optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)
        for step in range(args.steps):
            first = (step * ranks + rank) * args.batch
            batch = sequences[torch.arange(first, first + args.batch) % len(sequences)].to(device)
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = parallel(batch, labels=batch, use_cache=False).loss
            loss.backward()
            expertway.nn.clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if args.spare_slots and step % args.rebalance_every == 0:
                counted, planned = expertway.nn.rebalance(model)
                if rank == 0:
                    print(f"busiest rank over the mean: {counted.mean():.2f}, to become {planned.mean():.2f}")

            mean = loss.detach() / ranks
            dist.all_reduce(mean)
            if rank == 0:
                print(f"step {step}: loss {mean.item():.6f}", flush=True)

        expertway.nn.save_pretrained(model, args.output)
        if rank == 0:
            tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
