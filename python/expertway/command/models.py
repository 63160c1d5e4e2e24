"""The shape of a model's expert layers, from a preset or from its config.json."""

import difflib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from expertway.command.limits import require_within_limits
from expertway.command.outcome import UsageError


class Model(NamedTuple):
    name: str
    hidden: int
    experts: int
    topk: int


PRESETS = {
    model.name: model
    for model in (
        Model("deepseek-v3", 7168, 256, 8),
        Model("qwen3-235b-a22b", 4096, 128, 8),
        Model("qwen3-30b-a3b", 2048, 128, 8),
        Model("kimi-k2", 7168, 384, 8),
        Model("gpt-oss-120b", 2880, 128, 4),
        Model("gpt-oss-20b", 2880, 32, 4),
        Model("mixtral-8x7b", 4096, 8, 2),
        Model("mixtral-8x22b", 6144, 8, 2),
        Model("olmoe-1b-7b", 2048, 64, 8),
    )
}
FAMILIES = {
    "deepseek-r1": "deepseek-v3",
    "qwen3-moe": "qwen3-235b-a22b",
    "gpt-oss": "gpt-oss-120b",
    "mixtral": "mixtral-8x7b",
    "olmoe": "olmoe-1b-7b",
}

# A width that takes precedence: such models project their rows down before the experts.
_LATENT_FIELDS = ("moe_latent_size", "routed_expert_hidden_size")
_HIDDEN_FIELDS = ("hidden_size", "d_model", "dim")
_EXPERT_FIELDS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_TOPK_FIELDS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "n_activated_experts",
    "top_k_experts",
    "moe_top_k",
    "moe_topk",
    "moe_k",
)
# Where multimodal models keep their language model, and where some models keep their expert layers.
_MODEL_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config")
_LAYER_SECTIONS = ("ffn_config", "moe")
_MOST_CONFIG_BYTES = 64 << 20

_Fields = dict[str, Any]


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


_BY_KEY = {_key(name): PRESETS[FAMILIES.get(name, name)] for name in [*PRESETS, *FAMILIES]}


def find_models(words: Sequence[str]) -> list[Model]:
    """Commas part the names within a word, unless it is a path."""
    names = [name for word in words for name in ([word] if os.path.exists(word) else map(str.strip, word.split(",")))]
    return list(dict.fromkeys(find_model(name) for name in list(filter(None, names)) or [""]))


def find_model(name: str) -> Model:
    if _key(name) in _BY_KEY:
        return _BY_KEY[_key(name)]
    path = os.path.expanduser(name)
    if os.path.exists(path):
        return read_config(Path(path))
    nearest = difflib.get_close_matches(_key(Path(name).name), _BY_KEY, n=1, cutoff=0.5)
    advice = f"The nearest preset is {_BY_KEY[nearest[0]].name}" if nearest else f"Presets: {', '.join(PRESETS)}"
    raise UsageError(f"--model {name!r} is not a preset, a file or a folder, and nothing is downloaded. {advice}")


def read_config(path: Path) -> Model:
    file = _config_in(path) if path.is_dir() else path
    try:
        with file.open("rb") as stream:
            content = stream.read(_MOST_CONFIG_BYTES)  # The path may be that of the weights.
        return _model_of(str(path), json.loads(content))
    except OSError as error:
        problem = f"it cannot be read: {error.strerror}"
    except json.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        problem = (
            f"it is not JSON at line {error.lineno}, column {error.colno}, near {near!r}: {error.msg}. JSON allows no "
            "comments, trailing commas or text around it"
            if error.doc.strip()
            else "it is empty"
        )
    except UnicodeDecodeError as error:
        problem = f"byte {error.start} is not UTF-8; expected a model's config.json, saved as UTF-8"
    except UsageError as error:
        problem = str(error)
    raise UsageError(f"{file}: {problem}")


def _config_in(folder: Path) -> Path:
    """A model's own folder, or its folder in Hugging Face's cache."""
    found = list(folder.glob("config.json")) or sorted(folder.glob("snapshots/*/config.json"))
    if not found:
        raise UsageError(f"the folder {folder} has no config.json")
    if len(found) > 1:
        raise UsageError(f"the folder {folder} has {len(found)} snapshots; name one, such as {found[0].parent}")
    return found[0]


def _model_of(name: str, config: object) -> Model:
    if not isinstance(config, dict):
        raise UsageError(f"it holds a {type(config).__name__}; expected an object with a model's fields")
    fields = _expert_section(config)
    if fields is None:
        raise UsageError(f"it has none of {', '.join(_EXPERT_FIELDS)}, so it does not describe a mixture of experts")
    model = Model(
        name,
        hidden=_number(fields, _LATENT_FIELDS if _has(fields, _LATENT_FIELDS) else _HIDDEN_FIELDS),
        experts=_number(fields, _EXPERT_FIELDS),
        topk=_number(fields, _TOPK_FIELDS),
    )
    if model.topk > model.experts:
        raise UsageError(f"a token chooses {model.topk} experts, but there are only {model.experts}")
    require_within_limits(hidden=model.hidden, experts=model.experts, topk=model.topk)
    return model


def _has(fields: _Fields, names: Sequence[str]) -> bool:
    return any(fields.get(name) is not None for name in names)


def _expert_section(config: _Fields) -> _Fields | None:
    """The language model's section goes first: the fields beside it can be those of another part."""
    for name in _MODEL_SECTIONS:
        if isinstance(config.get(name), dict) and (section := _expert_section(config[name])):
            return section
    for name in _LAYER_SECTIONS:
        if isinstance(config.get(name), dict):
            config = config[name] | config
    return config if _has(config, _EXPERT_FIELDS) else None


def _number(fields: _Fields, names: Sequence[str]) -> int:
    given = {name: _whole(name, fields[name]) for name in names if fields.get(name) is not None}
    if not given:
        raise UsageError(f"{names[0]} is missing, as are its other names ({', '.join(names[1:])}); add it")
    if len(set(given.values())) > 1:
        raise UsageError(f"{' but '.join(f'{name} is {value}' for name, value in given.items())}; keep the right one")
    return next(iter(given.values()))


def _whole(name: str, value: object) -> int:
    """Some models give a list with a value for each layer."""
    layers = value if isinstance(value, list) else [value]
    digits = [re.fullmatch(r"([1-9][0-9]{0,8})(\.0)?", str(each).strip()) for each in layers]
    numbers = {int(match[1]) for match in digits if match}
    if not numbers or not all(digits):
        raise UsageError(f"{name} is {json.dumps(value)}; expected a whole number from 1 to 999999999")
    if len(numbers) > 1:
        raise UsageError(f"{name} differs between layers, {sorted(numbers)}; give a copy of the file with one value")
    return numbers.pop()
