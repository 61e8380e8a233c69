"""The serving process exits despite an unresponsive agent, and when its runtime fails."""

import pytest
import trio

from support.http_client import create_session_path, open_http_client, open_stream
from support.observation import get_terminal_reason
from support.server import HypercornProcess, ServerProcess, open_test_server
from trioflux.runtime.retention import RetentionSweeper

APP = """
import os, trio, trioflux
from trioflux.runtime.retention import RetentionSweeper

async def agent(turn):
    await turn.emit("started")
    with trio.CancelScope(shield=turn.content == "unresponsive"):
        await trio.sleep_forever()

async def fail_on_request(self):
    while not os.path.exists("fail"):
        await trio.sleep(0.01)
    raise MemoryError("injected")

RetentionSweeper.run = fail_on_request
app = trioflux.web.create_app(agent)

@app.after_serving
async def announce_shutdown():
    print("the host's hook ran")
"""
ENVIRONMENT = {"TRIOFLUX_DRAIN_SECONDS": "0", "TRIOFLUX_CANCEL_GRACE_SECONDS": "0.1"}


@pytest.fixture
def app_directory(tmp_path):
    (tmp_path / "user_app.py").write_text(APP)
    return tmp_path


async def wait_for_exit(server):
    return await trio.to_thread.run_sync(server.process.wait, 20)


@pytest.mark.parametrize(
    ("process_class", "target"),
    [(ServerProcess, "user_app:agent"), (HypercornProcess, "user_app:app")],
)
async def test_sigterm_saves_turns_and_exits_despite_unresponsive_agents(
    process_class, target, app_directory
):
    with process_class(target, cwd=app_directory, env=ENVIRONMENT) as server:
        async with open_http_client(server) as client:
            path, body = await create_session_path(client), {"content": "unresponsive"}
            async with open_stream(client, "POST", f"{path}/stream", json=body) as stream:
                await stream.read_frame()
                assert (await client.post(f"{path}/stop")).json() == {"stopped": True}
            metrics = (await client.get("/metrics")).text
            assert "\ntrioflux_unresponsive_agents_total 1.0" in metrics
            assert "\ntrioflux_live_unresponsive_agents 1.0" in metrics
            async with open_stream(client, "POST", f"{path}/stream", json=body) as stream:
                await stream.read_frame()
                server.process.terminate()
                assert (
                    get_terminal_reason(await stream.read_remaining_frames()) == "server_shutdown"
                )
        assert await wait_for_exit(server) == 0
        assert "exiting without waiting" in server.log
        assert process_class is ServerProcess or "the host's hook ran" in server.log
    async with (
        open_test_server(print, store=app_directory / "trioflux.db") as restarted,
        open_http_client(restarted) as client,
    ):
        assert (await client.get(path)).json()["ending"]["payload"]["code"] == "server_shutdown"


@pytest.mark.parametrize("content", ["responsive", "unresponsive"])
@pytest.mark.parametrize(
    ("process_class", "args"),
    [
        (ServerProcess, ["user_app:agent"]),
        (HypercornProcess, ["-w", "0", "user_app:app"]),
        (HypercornProcess, ["user_app:app"]),
    ],
)
async def test_a_failed_runtime_notifies_readers_and_exits_with_an_error(
    process_class, args, content, app_directory
):
    with process_class(*args, cwd=app_directory, env=ENVIRONMENT) as server:
        async with open_http_client(server) as client:
            path = f"{await create_session_path(client)}/stream"
            async with open_stream(client, "POST", path, json={"content": content}) as stream:
                await stream.read_frame()
                (app_directory / "fail").touch()
                assert get_terminal_reason(await stream.read_remaining_frames()) == "server_lost"
        exit_code = await wait_for_exit(server)
        # Hypercorn's parent process discards its workers' exit codes.
        assert exit_code == 1 or args == ["user_app:app"]
        expected_log = "MemoryError: injected" if content == "responsive" else "the runtime failed"
        assert expected_log in server.log


async def test_a_failed_runtime_raises_its_error_from_a_hosts_serve(monkeypatch):
    must_fail = trio.Event()

    async def fail_on_request(self):
        await must_fail.wait()
        raise MemoryError

    monkeypatch.setattr(RetentionSweeper, "run", fail_on_request)
    with trio.fail_after(20), pytest.raises(MemoryError):
        async with open_test_server(print):
            must_fail.set()
            await trio.sleep_forever()
