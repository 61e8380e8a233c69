"""The virtualenvs of tests/run and benchmarks/run. Imports only the standard library."""

import hashlib
import os
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def install_if_outdated(manifest, output_directory, command):
    """Run `command` in the directory of `manifest`, if either changed since the last install."""
    stamp_path = output_directory / ".built-from"
    digest = hashlib.sha256(manifest.read_bytes() + repr(command[1:]).encode()).hexdigest()
    if not stamp_path.exists() or stamp_path.read_text() != digest:
        print(f"Installing into {output_directory.relative_to(ROOT)}", flush=True)
        subprocess.run(command, cwd=manifest.parent, check=True)
        stamp_path.write_text(digest)


def read_pyproject():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())


def list_requirements():
    """Return the requirements of trioflux and of all its extras."""
    project = read_pyproject()["project"]
    extras = [item for extra in project["optional-dependencies"].values() for item in extra]
    return [item for item in project["dependencies"] + extras if not item.startswith("trioflux[")]


def pin_lower_bound(requirement):
    """Convert "name>=1.2,<2" to "name==1.2". Raises ValueError if there is no lower bound."""
    match = re.fullmatch(r"([^<>=]+)[>=]=([\w.]+)[^;]*(;.*)?", requirement)
    if match is None:
        raise ValueError(f"the requirement {requirement!r} has no lower bound")
    return match.expand(r"\1==\2\3")


def create_virtualenv(name, *groups, lowest=False):
    """Install trioflux and the dependency `groups` in virtualenv `name`, and return its Python.

    With `lowest`, each of trioflux's requirements is installed at its lower bound.
    """
    directory = ROOT / name
    python = directory / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not python.exists():
        venv.create(directory, with_pip=True)
    dependency_groups = read_pyproject()["dependency-groups"]
    packages = [package for group in groups for package in dependency_groups[group]]
    if lowest:
        packages += map(pin_lower_bound, list_requirements())
    command = [python, "-m", "pip", "install", "-q", "-e", ".[all]", *packages]
    install_if_outdated(ROOT / "pyproject.toml", directory, command)
    return python


def create_test_virtualenv():
    """Return the Python of the virtualenv that has everything for the tests and the linters."""
    return create_virtualenv(f".venv-test-{PYTHON_VERSION}", "test", "frameworks", "lint", "bench")
