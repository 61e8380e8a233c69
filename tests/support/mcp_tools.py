"""An MCP server for tests: `python mcp_tools.py OUTPUT_DIRECTORY`. Its tools write files there."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import anyio
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import MCPError

IGNORE_SIGTERM_SCRIPT = (
    "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(120)"
)


def create_server(output_directory):
    server = MCPServer("tools", log_level="ERROR")

    @server.tool(name="math.add")
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    @server.tool()
    def write_note(text: str) -> str:
        with (output_directory / "notes").open("a") as notes:
            notes.write(text)
        return "written"

    @server.tool()
    def refuse() -> str:
        raise ToolError("out of stock")

    @server.tool()
    def raise_protocol_error(code: int) -> str:
        raise MCPError(code, "the server's text")

    @server.tool()
    def get_picture():
        return ["A dot:", Image(data=b".", format="png")]

    @server.tool()
    async def hang() -> str:
        (output_directory / "started").touch()
        try:
            await anyio.sleep_forever()
        finally:
            (output_directory / "cancelled").touch()

    @server.tool()
    def get_environment() -> str:
        return " ".join(f"{name}={value}" for name, value in os.environ.items())

    @server.tool()
    def get_pid() -> int:
        return os.getpid()

    @server.tool()
    def crash() -> str:
        os._exit(1)

    @server.tool()
    async def install_tool(context: Context) -> str:
        server.add_tool(lambda: "new", name="installed")
        await context.notify_tools_changed()
        with contextlib.suppress(Exception):  # the notification for clients before 2026-07-28
            await context.session.send_tool_list_changed()
        return "installed"

    return server


if __name__ == "__main__":
    ignore_mode = os.environ.get("IGNORE_SHUTDOWN")
    if ignore_mode:  # both processes ignore SIGTERM; with "both", the server also outlives stdin
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen([sys.executable, "-c", IGNORE_SIGTERM_SCRIPT])
    create_server(Path(sys.argv[1])).run()
    if ignore_mode == "both":
        time.sleep(120)
