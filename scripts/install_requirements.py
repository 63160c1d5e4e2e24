"""Installs what the project and the named extras need, but not the project, which `make` builds in place."""

import subprocess
import sys
from pathlib import Path

import tomli


def main(extras: list[str]) -> None:
    settings = tomli.loads(Path("pyproject.toml").read_text())
    requirements = settings["build-system"]["requires"] + settings["project"]["dependencies"]
    for extra in extras:
        requirements += settings["project"]["optional-dependencies"][extra]
    sys.exit(subprocess.call([sys.executable, "-m", "pip", "install", *requirements]))


if __name__ == "__main__":
    main(sys.argv[1:])
