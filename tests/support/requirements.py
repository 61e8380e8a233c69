"""External requirements of tests. If one is missing, the test is skipped, or fails under CI."""

import glob
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
_INSTALL_COMMANDS = {
    "redis-server": "sudo apt-get install redis-server",
    "postgres": "sudo apt-get install postgresql",
    "initdb": "sudo apt-get install postgresql",
    "pgbouncer": "sudo apt-get install pgbouncer",
    "nginx": "sudo apt-get install nginx",
    "chromium": "sudo apt-get install chromium",
    "node": "sudo apt-get install nodejs npm",
    "npm": "sudo apt-get install nodejs npm",
    "curl": "sudo apt-get install curl",
    "git": "sudo apt-get install git",
    "cc": "sudo apt-get install gcc",
    "docker-compose": "micromamba install -c conda-forge docker-compose",
}


def skip_or_fail(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def find_executable(name):
    """Return the path of the program `name`. Calls `skip_or_fail` if it is not installed."""
    postgres_directories = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
    search_path = os.pathsep.join([*postgres_directories, os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=search_path) or skip_or_fail(
        f"needs {name}: {_INSTALL_COMMANDS[name]}"
    )


def get_fixture_path(name):
    """Return the path of third-party recordings kept outside the repository, or skip the test."""
    path = ROOT.parent / "shared" / "data" / name
    return path if path.exists() else pytest.skip(f"needs the public recordings in {path}")
