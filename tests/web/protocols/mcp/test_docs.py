"""Runs the client example in docs/mcp.md against the demo agent."""

import subprocess
import sys

from support.docs import read_code_blocks
from support.server import ServerProcess


def test_client_example_runs():
    with ServerProcess() as server:
        code = read_code_blocks("docs/mcp.md", "python")[0].replace(
            "http://127.0.0.1:8000", server.url
        )
        output = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60)
    assert "That was reasoning" in output and "The tool answered" in output
