"""Runs an MCP server's command, and kills its process group when it or trioflux exits.

The arguments are trioflux's process id and the command. This script is the process group leader,
so it also works after trioflux receives SIGKILL, and covers children of a launcher such as npx.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 2


def supervise_command(parent_pid: int, command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # only the other group members should exit
    try:
        server = subprocess.Popen(command)
        while server.poll() is None and os.getppid() == parent_pid:
            with suppress(subprocess.TimeoutExpired):
                server.wait(_POLL_SECONDS)
        os.killpg(os.getpid(), signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            server.wait(_GRACE_SECONDS)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    supervise_command(int(sys.argv[1]), sys.argv[2:])
