"""Presets, and config files as model makers and users write them."""

import json
from pathlib import Path

import pytest

from expertway.command.models import PRESETS, find_model, find_models
from expertway.command.outcome import UsageError

MIXTRAL = {"hidden_size": 4096, "num_local_experts": 8, "num_experts_per_tok": 2}
KIMI = {"hidden_size": 7168, "n_routed_experts": 384, "n_shared_experts": 1, "num_experts_per_tok": 8, "topk_group": 1}
CONFIGS = {
    "Kimi K2": (KIMI, (7168, 384, 8)),
    "Mixtral": (MIXTRAL, (4096, 8, 2)),
    "Qwen3, with a sampling top_k": (
        {"hidden_size": 2048, "num_experts": 128, "num_experts_per_tok": 8, "top_k": 50},
        (2048, 128, 8),
    ),
    "gpt-oss, with two names": (
        {"hidden_size": 2880, "num_local_experts": 32, "num_experts_per_tok": 4, "experts_per_token": 4},
        (2880, 32, 4),
    ),
    "DeepSeek's own code": ({"dim": 7168, "n_routed_experts": 256, "n_activated_experts": 8}, (7168, 256, 8)),
    "DBRX": ({"d_model": 6144, "ffn_config": {"moe_num_experts": 16, "moe_top_k": 4}}, (6144, 16, 4)),
    "a value for each layer": ({"hidden_size": 4096, "num_experts": 64, "moe_topk": [8, 8, 8]}, (4096, 64, 8)),
    "latent experts": (KIMI | {"moe_latent_size": 1024}, (1024, 384, 8)),
    "null fields": (KIMI | {"moe_latent_size": None, "num_experts": None, "text_config": None}, (7168, 384, 8)),
    "multimodal": ({"hidden_size": 2048, "vision_config": {"hidden_size": 1152}, "text_config": KIMI}, (7168, 384, 8)),
    "nested twice": ({"thinker_config": {"text_config": MIXTRAL}}, (4096, 8, 2)),
    "typed loosely": (MIXTRAL | {"hidden_size": "4096", "num_local_experts": 8.0}, (4096, 8, 2)),
}


def shape_in(folder, content):
    (folder / "config.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return find_model(str(folder / "config.json"))[1:]


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_shape_is_found(tmp_path, kind):
    config, shape = CONFIGS[kind]
    assert shape_in(tmp_path, config) == shape


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    assert shape_in(tmp_path, json.dumps(MIXTRAL, indent=2).replace("\n", "\r\n").encode(encoding)) == (4096, 8, 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"hidden_size": 4096}, "does not describe a mixture of experts"),
        ({"hidden_size": 4096, "num_experts": 8}, "num_experts_per_tok is missing"),
        (MIXTRAL | {"num_experts": 16}, "num_experts is 16 but num_local_experts is 8"),
        (MIXTRAL | {"num_experts_per_tok": 9}, "chooses 9 experts, but there are only 8"),
        (MIXTRAL | {"num_experts_per_tok": [2, 4]}, r"differs between layers, \[2, 4\]"),
        (MIXTRAL | {"num_experts_per_tok": True}, "num_experts_per_tok is true"),
        (MIXTRAL | {"hidden_size": "4,096"}, 'hidden_size is "4,096"'),
        (MIXTRAL | {"hidden_size": 0}, "hidden_size is 0"),
        (MIXTRAL | {"num_local_experts": 9000}, "experts is 9000; expected 1 to 8192"),
        ([MIXTRAL], "holds a list"),
        (b'{\n"hidden_size": 4096,\n// a note\n}', "not JSON.*line 3.*a note"),
        (b'{"hidden_size": 4096,}', "trailing commas"),
        (b"", "it is empty"),
        (b'{"name": "caf\xe9"}', "byte 13 is not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_used_gets_its_cause(tmp_path, content, cause):
    with pytest.raises(UsageError, match=f"config.json: .*{cause}"):
        shape_in(tmp_path, content)


def test_folders(tmp_path):
    with pytest.raises(UsageError, match=r"has no config\.json"):
        find_model(str(tmp_path))
    first, second = (tmp_path / "snapshots" / name for name in ("a, b", "c"))
    first.mkdir(parents=True)
    shape_in(first, MIXTRAL)
    assert [model[1:] for model in find_models([str(first), str(tmp_path)])] == [(4096, 8, 2)] * 2
    second.mkdir()
    shape_in(second, KIMI)
    with pytest.raises(UsageError, match="has 2 snapshots"):
        find_model(str(tmp_path))


def test_preset_names_take_any_case_and_spacing():
    names = [model.name for model in find_models(["DeepSeek-V3 , Kimi K2,", "GPT_OSS", " OLMoE ", "deepseekv3"])]
    assert names == ["deepseek-v3", "kimi-k2", "gpt-oss-120b", "olmoe-1b-7b"]


def test_a_folder_with_the_name_of_a_preset_needs_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mixtral").mkdir()
    shape_in(Path("mixtral"), KIMI)
    assert [model.experts for model in find_models(["mixtral", "./mixtral"])] == [8, 384]


@pytest.mark.parametrize(("typed", "meant"), [("mixtrel", "mixtral-8x7b"), ("deepseek-ai/DeepSeek-V3", "deepseek-v3")])
def test_an_unknown_name_gets_the_nearest_preset(typed, meant):
    with pytest.raises(UsageError, match=f"'{typed}' is not a preset.*nearest preset is {meant}"):
        find_model(typed)


@pytest.mark.parametrize(
    ("model_type", "preset"),
    [
        ("deepseek_v3", "deepseek-v3"),
        ("qwen3_moe", "qwen3-30b-a3b"),
        ("gpt_oss", "gpt-oss-120b"),
        ("mixtral", "mixtral-8x7b"),
        ("olmoe", "olmoe-1b-7b"),
    ],
)
def test_presets_match_what_transformers_saves(tmp_path, model_type, preset):
    pytest.importorskip("transformers").AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    assert find_model(str(tmp_path))[1:] == PRESETS[preset][1:]
