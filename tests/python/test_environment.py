"""Mistyped settings."""

import re
from pathlib import Path

import pytest

import expertway
from expertway import environment
from expertway.environment import BUILD_VARIABLES, RUN_VARIABLES, mistyped_variables

ROOT = Path(__file__).parents[2]


def names_in(pattern, *globs):
    files = [path for glob in globs for path in ROOT.glob(glob) if path.name != Path(environment.__file__).name]
    return {name for path in files for name in re.findall(pattern, path.read_text())}


def test_the_names_are_those_that_the_source_reads():
    sources = ("src/*/*.[ch]pp", "src/*/*.cu*", "python/**/*.cpp", "python/**/*.py", "compat/deep_ep/**/*.py")
    assert set(RUN_VARIABLES) == names_in(r'"(EXPERTWAY_[A-Z0-9_]+)"', *sources)
    assert set(BUILD_VARIABLES) == names_in(r'env = "(EXPERTWAY_\w+)"', "pyproject.toml")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("EXPERTWAY_NIC", "EXPERTWAY_NICS"),
        ("EXPERTWAY_NICMAP", "EXPERTWAY_NIC_MAP"),
        ("EXPERTWAY_PROVIDOR", "EXPERTWAY_PROVIDER"),
        ("EXPERTWAY_THREADS", "EXPERTWAY_PROXY_THREADS"),
        ("expertway_debug", "EXPERTWAY_DEBUG"),
        ("EXPERT_WAY_MODE", "EXPERTWAY_MODE"),
        ("EXPERWAY_STAGED", "EXPERTWAY_STAGED"),
        ("EXPERTWAYDEBUG", "EXPERTWAY_DEBUG"),
    ],
)
def test_the_nearest_name_is_given(typed, meant):
    assert mistyped_variables({typed: "1"}) == [
        f"{typed} is set, but Expertway has no such setting. The nearest is {meant}."
    ]


def test_real_names_and_those_of_other_programs_pass():
    names = [*RUN_VARIABLES, *BUILD_VARIABLES, "EXPERT_PARALLEL_SIZE", "EXPERTS", "PATH", "NCCL_DEBUG", "_"]
    assert mistyped_variables(dict.fromkeys(names, "1")) == []


def test_the_default_is_this_process(monkeypatch):
    monkeypatch.setenv("EXPERTWAY_NODES", "2")
    assert any("The nearest is EXPERTWAY_NODE." in sentence for sentence in mistyped_variables())


def test_creating_an_exchange_warns(monkeypatch):
    monkeypatch.setenv("EXPERTWAY_PROVDER", "tcp")
    with pytest.warns(UserWarning, match="EXPERTWAY_PROVDER is set.*nearest is EXPERTWAY_PROVIDER"):
        expertway.Exchange(device="cpu", window_bytes=1 << 18).close()
