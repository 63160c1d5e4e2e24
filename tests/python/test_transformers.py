"""Sharded transformers models, against the same models whole in one process."""

import re
import sys
from functools import partial

import pytest
import torch

import expertway
import expertway.nn
from support.cluster import Cluster
from support.pool import DEADLINE
from test_programs import ROOT, output_of

transformers = pytest.importorskip("transformers")
from small_models import FAMILIES, VOCABULARY, small_model, train, train_alone  # noqa: E402

RANKS = 3
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


@pytest.fixture(params=[Cluster(), Cluster(2)], ids=["one node", "two nodes"], scope="module")
def nodes(request, node_pool):
    return node_pool.across(request.param)


def shard(rank, model):
    return expertway.nn.shard_experts(model, rank.group, device=rank.device, timeout=DEADLINE / 2, sms=1)


def random_tokens(*shape):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(1))


def compare_logits_and_gradients(rank, family):
    whole, model = small_model(family), small_model(family)
    batches = [random_tokens(2, 4 + 3 * each) for each in range(rank.size)]
    expected = [whole(batch, labels=batch) for batch in batches]
    (sum(each.loss for each in expected) / rank.size).backward()

    with shard(rank, model) as exchange:
        batch = batches[rank.rank].to(rank.device)
        parallel = expertway.nn.data_parallel(model, rank.group)
        actual = parallel(batch, labels=batch)
        actual.loss.backward()
    torch.testing.assert_close(actual.logits.cpu(), expected[rank.rank].logits, rtol=1e-4, atol=1e-4)
    held = exchange.local_experts(experts=8)
    assert len(held) < 8
    for name, parameter in whole.named_parameters():
        gradient = parameter.grad[held.start : held.stop] if ".experts." in name else parameter.grad
        assert (model.get_parameter(name).grad.cpu() - gradient).norm() < 1e-4 * gradient.norm(), name
    return exchange.nodes


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match_the_unsharded_model(nodes, family):
    assert nodes.run(RANKS, compare_logits_and_gradients, family)[0] == nodes.cluster.nodes(RANKS)


def train_and_save(rank, family, batches, folder):
    model = small_model(family).train()
    model.gradient_checkpointing_enable({"use_reentrant": family == "mixtral"})
    with shard(rank, model):
        parallel = expertway.nn.data_parallel(model, rank.group)
        clip = partial(expertway.nn.clip_grad_norm_, max_norm=1, group=rank.group)
        losses = train(parallel, batches[:, rank.rank].to(rank.device), 3e-3, clip)
        expertway.nn.save_pretrained(parallel, folder, rank.group)
    return losses


def assert_same_logits(folder, expected_model):
    saved, tokens = transformers.AutoModelForCausalLM.from_pretrained(folder), random_tokens(2, 6)
    torch.testing.assert_close(saved(tokens).logits, expected_model(tokens).logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_training_follows_one_process_and_saves_the_same_model(node_pool, family, tmp_path):
    batches = random_tokens(2, RANKS, 2, 8).repeat(4, 1, 1, 1)
    losses = torch.stack(node_pool.run(RANKS, train_and_save, family, batches, tmp_path)).mean(0)
    whole = small_model(family)
    torch.testing.assert_close(losses, train_alone(whole, batches.flatten(1, 2), 3e-3), rtol=1e-4, atol=0)
    assert losses[-1] < 0.9 * losses[1]
    assert_same_logits(tmp_path, whole)


def skewed_model():
    """Its router favours experts 0 to 2, which are rank 0's."""
    model = small_model("deepseek_v3")
    for layer in model.model.layers[1:]:
        layer.mlp.gate.e_score_correction_bias[:3] = 0.3
    return model


def train_with_replicas(rank, batches, folder):
    model, imbalances = skewed_model().train(), []
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def clip_and_rebalance(parallel):
        expertway.nn.clip_grad_norm_(parallel, 1, rank.group)
        imbalances.append(expertway.nn.rebalance(parallel).counted)

    with shard(rank, model), expertway.nn.add_spare_slots(model, 2, rank.group, timeout=DEADLINE / 2, sms=1):
        parallel = expertway.nn.data_parallel(model, rank.group)
        losses = train(parallel, batches[:, rank.rank].to(rank.device), 3e-3, clip_and_rebalance)
        expertway.nn.save_pretrained(parallel, folder, rank.group)
    return losses, torch.stack(imbalances)


def test_training_with_replicas_follows_one_process_and_saves_the_same_model(nodes, tmp_path):
    batches = random_tokens(2, RANKS, 2, 16).repeat(3, 1, 1, 1)
    losses, imbalances = zip(*nodes.run(RANKS, train_with_replicas, batches, tmp_path), strict=True)
    whole = skewed_model()
    expected = train_alone(whole, batches.flatten(1, 2), 3e-3)
    torch.testing.assert_close(torch.stack(losses).mean(0), expected, rtol=1e-4, atol=0)
    assert_same_logits(tmp_path, whole)
    assert imbalances[0][1:].max() < 1.4 < 1.8 < imbalances[0][0].min()


def generate_unevenly(rank):
    whole, model = small_model("deepseek_v3").eval(), small_model("deepseek_v3").eval()
    with shard(rank, model), expertway.nn.uneven_steps(model):
        for new_tokens in [(), (6, 2), (3,)][rank.rank]:
            prompt, options = random_tokens(1, 2 + rank.rank), {"max_new_tokens": new_tokens, "do_sample": False}
            assert (
                model.generate(prompt.to(rank.device), **options).tolist() == whole.generate(prompt, **options).tolist()
            )


def test_ranks_generate_different_amounts(nodes):
    nodes.run(RANKS, generate_unevenly)


def test_sharding_keeps_types_and_frozen_experts_and_names_mistakes(tmp_path):
    model = small_model("olmoe").bfloat16().eval()
    model.model.layers[0].mlp.experts.requires_grad_(False)

    def described():
        return {name: (each.dtype, each.requires_grad) for name, each in model.named_parameters()}

    before = described()
    with expertway.nn.shard_experts(model) as exchange:
        assert exchange.device.type == "cpu"
        assert described() == before
        assert not any(module.training for module in model.modules())
        assert model(random_tokens(1, 3)).logits.isfinite().all()
    with pytest.raises(expertway.InvalidArgumentError, match="sharded already"):
        expertway.nn.shard_experts(model)
    with pytest.raises(expertway.InvalidArgumentError, match="a Linear, has no experts"):
        expertway.nn.shard_experts(model.lm_head)
    (tmp_path / "file").touch()
    with pytest.raises(expertway.InvalidArgumentError, match="which is a file"):
        expertway.nn.save_pretrained(model, tmp_path / "file")


def words(tokens):
    return " ".join(f"w{token}" for token in tokens.flatten().tolist())


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    import tokenizers

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "checkpoint")
    small_model("mixtral").save_pretrained(tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


def test_the_generation_example(checkpoint):
    prompts = random_tokens(3, 4)
    output = output_of(*TORCHRUN, ROOT / "examples/generate.py", checkpoint, *map(words, prompts), "--new-tokens=5")
    expected = small_model("mixtral").eval().generate(prompts, max_new_tokens=5)
    assert sorted(output.splitlines()) == sorted(f"rank {nth % 2}: {words(each)}" for nth, each in enumerate(expected))


@pytest.mark.parametrize("spare_slots", [0, 1])
def test_the_training_example(checkpoint, tmp_path, spare_slots):
    batches, text, trained = random_tokens(3, 4, 8), tmp_path / "text", tmp_path / "trained"
    text.write_text(words(batches))
    options = ["--steps=3", "--length=8", "--learning-rate=3e-3", f"--spare-slots={spare_slots}"]
    output = output_of(*TORCHRUN, ROOT / "examples/train.py", checkpoint, text, trained, *options)
    whole = small_model("mixtral")
    losses = torch.tensor([float(loss) for loss in re.findall(r"loss (\S+)", output)])
    torch.testing.assert_close(losses, train_alone(whole, batches, 3e-3), rtol=1e-4, atol=0)
    assert_same_logits(trained, whole)
    imbalances = re.findall(r"mean: (\S+), to become (\S+)", output)
    assert [float(planned) <= float(counted) for counted, planned in imbalances] == [True] * spare_slots
