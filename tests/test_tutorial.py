"""Runs the code and commands of docs/tutorial.md, except the installation, in order."""

import os
import subprocess
import sys
from pathlib import Path

from support.docs import read_code_blocks
from support.http_client import parse_frames
from support.observation import get_event_ids, get_payloads
from support.requirements import find_executable
from support.server import ServerProcess


class ShellServerProcess(ServerProcess):
    """Starts the server with a shell command, on a free port."""

    def build_command_line(self):
        return ["sh", "-c", *self.args]


def test_tutorial(tmp_path):
    find_executable("curl")
    [source] = read_code_blocks("docs/tutorial.md", "python")
    serve_command, *client_commands = read_code_blocks("docs/tutorial.md", "sh")
    (tmp_path / "shop.py").write_text(source)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {"PATH": path, "TRIOFLUX_PORT": "0"}
    with ShellServerProcess(serve_command, cwd=tmp_path, env=env) as server:
        script = "".join(client_commands).replace("http://127.0.0.1:8000", server.url)
        output = subprocess.check_output(["sh", "-ec", script], env=server.env, timeout=60)
    frames = parse_frames(output)
    assert [frame.type for frame in frames] == [
        *("turn.tool_call", "interrupt", "turn.tool_result"),
        *["content"] * 5,
        "done",
    ]
    assert get_event_ids(frames) == list(range(1, 10))
    assert "".join(get_payloads(frames)) == "Refunded $30.00 on order A1001. "
