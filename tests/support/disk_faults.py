"""Disk faults for the SQLite store: see disk_faults.c."""

import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.requirements import find_executable


def build_preload_environment(output_directory):
    """Compile the library, and return the environment variables that load it."""
    if sys.platform != "linux":
        pytest.skip("the fault injection library needs Linux")
    library, source = output_directory / "disk_faults.so", Path(__file__).with_suffix(".c")
    subprocess.run(
        [find_executable("cc"), "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True
    )
    return {"LD_PRELOAD": str(library)}


def discard_unsynced_writes(path):
    """Revert the killed store at `path` and its WAL to their contents at their last syncs."""
    Path(f"{path}-shm").unlink(missing_ok=True)
    for file in (path, Path(f"{path}-wal")):
        synced = Path(f"{file}.synced")
        file.write_bytes(synced.read_bytes() if synced.exists() else b"")


@contextmanager
def limit_file_size(size):
    """Fail every write past `size` bytes of a file, here and in new child processes."""
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, previous[1]))  # Python ignores SIGXFSZ
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


@contextmanager
def mount_tmpfs(directory, size):
    """Mount a file system of `size` bytes at `directory`, or skip the test."""
    command = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", directory]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not permitted")
    try:
        yield
    finally:
        subprocess.run(["umount", directory], check=True)


def fill_disk(directory):
    """Use up the free space of the tmpfs at `directory`."""
    with (directory / "filler").open("ab", buffering=0) as file, pytest.raises(OSError):
        while True:
            file.write(bytes(4096))
