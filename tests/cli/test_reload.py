import httpx
import psutil
import pytest
import trio

from support.http_client import create_session_path, open_http_client, open_stream, parse_frames
from support.observation import get_payloads, get_terminal_reason, wait_until
from support.server import ServerProcess

pytestmark = pytest.mark.slow

AGENT_SOURCE = """
import trio, trioflux

@trioflux.resumable
async def agent(turn):
    await turn.emit("before")
    await trio.sleep({seconds})
    await turn.emit("after")
"""


async def test_an_answer_survives_a_broken_edit_and_its_correction(tmp_path):
    (source := tmp_path / "user_agent.py").write_text(AGENT_SOURCE.format(seconds=999))
    arguments = "user_agent:agent", "--reload", "--drain-seconds", 999
    with ServerProcess(*arguments, cwd=tmp_path) as server:
        async with open_http_client(server) as client:
            path = await create_session_path(client) + "/stream"
            async with open_stream(client, "POST", path, json={"content": "hi"}) as response:
                first = await response.read_frame()
                source.write_text("def broken(")
                with pytest.raises(httpx.TransportError):
                    await response.read_remaining_frames()
            await wait_until(lambda: "The server has exited" in server.log)
            source.write_text(AGENT_SOURCE.format(seconds=0))
            reply = await client.get(path, headers={"Last-Event-ID": first.event_id})
        frames = [first, *parse_frames(reply.content)]
        assert get_payloads(frames) == ["before", "after"]
        assert get_terminal_reason(frames) == "complete"
        (child,) = psutil.Process(server.process.pid).children()
        server.process.terminate()
        assert await trio.to_thread.run_sync(server.process.wait, 30) == 0
        assert not child.is_running()
