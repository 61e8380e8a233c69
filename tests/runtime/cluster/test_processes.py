"""Real servers that are killed, paused and shut down, and Redis outages."""

import subprocess
import sys

import psutil
import pytest
import trio

from support.http_client import (
    create_session_path,
    open_http_client,
    open_stream,
    parse_error,
    parse_frames,
)
from support.nginx import run_nginx
from support.observation import get_event_ids, get_payloads, get_terminal_reason, wait_until
from support.redis_server import RedisServer, pause_process
from support.server import HypercornProcess, ServerProcess

AGENT = """
import os, pathlib, trio, trioflux
from support.agents import approval_agent

async def agent(turn):
    if turn.content in ("refund", ""):
        return await approval_agent(turn)
    try:
        await turn.emit(f"{os.getpid()} ")
        while turn.content != "brief" and not os.path.exists("finish"):
            await trio.sleep(0.02)
            if turn.content == "talk":
                await turn.emit("more ")
    finally:
        pathlib.Path("exited").touch()
"""
APP = "import mine, trioflux\napp = trioflux.web.create_app(mine.agent)"
LEASE_SECONDS = 1.5


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("nodes")
    (path / "mine.py").write_text(AGENT)
    (path / "served.py").write_text(APP)
    return path


@pytest.fixture(autouse=True)
def _delete_marker_files(directory):
    for name in ("finish", "exited"):
        (directory / name).unlink(missing_ok=True)


@pytest.fixture(scope="module")
def servers(directory):
    with RedisServer() as redis:
        options = ["mine:agent", "--store", redis.url, "--lease-seconds", LEASE_SECONDS]
        with (
            ServerProcess(*options, cwd=directory) as a,
            ServerProcess(*options, cwd=directory) as b,
        ):
            yield redis, a, b


@pytest.fixture
def nodes(servers):
    for server in servers:
        if server.process.poll() is not None:
            server.start()
    yield servers[1:]
    assert not any("Traceback" in node.log for node in servers[1:])


def open_send_stream(client, path, content):
    return open_stream(client, "POST", f"{path}/stream", json={"content": content})


async def send_message(client, path, content="brief"):
    return parse_frames((await client.post(f"{path}/stream", json={"content": content})).content)


async def read_all_frames(stream):
    await stream.read_remaining_frames()
    return parse_frames(stream.data)


async def get_last_message(client, path):
    message = (await client.get(f"{path}/messages")).json()["messages"][-1]
    return message["content"], message["reason"]


async def wait_for_health_status(status, *clients):
    with trio.fail_after(30):
        for client in clients:
            while (await client.get("/healthz")).status_code != status:
                await trio.sleep(0.02)


async def test_a_whole_conversation_works_through_round_robin_nginx(nodes):
    with run_nginx(*(node.url for node in nodes)) as url:
        async with open_http_client(nodes[0]) as client:
            client.base_url = url
            path = await create_session_path(client)
            answered_by = {get_payloads(await send_message(client, path))[0] for _ in range(4)}
            assert answered_by == {f"{node.process.pid} " for node in nodes}
            interrupt_id = (await send_message(client, path, "refund"))[-1].payload["interrupt_id"]
            decision = {"interrupt_id": interrupt_id, "decision": "approve"}
            first, again = [await client.post(f"{path}/resume", json=decision) for _ in range(2)]
            assert (
                first.content == again.content
                and get_terminal_reason(parse_frames(first.content)) == "complete"
            )
            async with open_send_stream(client, path, "talk") as stream:
                await stream.read_frame()
                assert (await client.post(f"{path}/stop")).json() == {"stopped": True}
                assert get_terminal_reason(await read_all_frames(stream)) == "stopped"
            assert (await client.delete(path)).status_code == 204
            assert [(await client.get(path)).status_code for _ in range(2)] == [404, 404]


async def test_remote_readers_get_server_lost_when_a_node_dies(servers, nodes):
    async with open_http_client(nodes[0]) as a, open_http_client(nodes[1]) as b:
        path, unwatched = await create_session_path(a), await create_session_path(a)
        async with (
            open_send_stream(a, unwatched, "wait"),
            open_send_stream(a, path, "talk") as sent,
        ):
            await sent.read_until(b"more")
        async with open_stream(b, "GET", f"{path}/stream") as stream:
            await stream.read_frame()
            nodes[0].kill()
            with trio.fail_after(5 * LEASE_SECONDS):
                frames = await read_all_frames(stream)
        assert get_terminal_reason(frames) == "server_lost" and get_event_ids(frames) == list(
            range(1, len(frames) + 1)
        )
        assert await get_last_message(b, path) == ("".join(get_payloads(frames)), "server_lost")
        assert get_event_ids(await send_message(b, path))[0] == len(frames) + 1
        await wait_until(lambda: not servers[0].client.exists("trioflux:running"))


@pytest.mark.parametrize("content", ["talk", "wait"])
async def test_a_paused_node_cannot_write_again_and_stops_its_agent(nodes, directory, content):
    async with open_http_client(nodes[0]) as a, open_http_client(nodes[1]) as b:
        path = await create_session_path(a)
        async with open_send_stream(a, path, content) as own:
            await own.read_frame()
            with pause_process(nodes[0].process):
                frames = parse_frames((await b.get(f"{path}/stream")).content)
                later = await send_message(b, path)
                (directory / "exited").unlink()
            assert (
                await read_all_frames(own) == frames
                and get_terminal_reason(frames) == "server_lost"
            )
        await wait_until((directory / "exited").exists)
        assert parse_frames((await a.get(f"{path}/stream?after=0")).content) == frames
        assert get_event_ids(await send_message(a, path))[0] == get_event_ids(later)[-1] + 1


async def test_a_single_node_ends_its_turns_after_its_lease_expires(redis, directory):
    with ServerProcess(
        "mine:agent", "--store", redis.url, "--lease-seconds", 1, cwd=directory
    ) as node:
        async with open_http_client(node) as client:
            path = await create_session_path(client)
            async with open_send_stream(client, path, "talk") as stream:
                await stream.read_frame()
                with pause_process(node.process):
                    await trio.sleep(1.3)
                assert get_terminal_reason(await read_all_frames(stream)) == "server_lost"


async def test_turns_wait_for_redis_then_fail_and_the_nodes_recover(servers, nodes, directory):
    redis = servers[0]
    async with open_http_client(nodes[0]) as a, open_http_client(nodes[1]) as b:
        path = await create_session_path(a)
        async with (
            open_send_stream(a, path, "talk") as own,
            open_stream(b, "GET", f"{path}/stream") as other,
        ):
            await other.read_until(b"more")
            redis.stop()
            redis.start()
            last_id = redis.client.hget(f"trioflux:session:{path.split('/')[-1]}", "last_id")
            await other.read_until(b"id: %d\n" % (int(last_id) + 5))

            redis.stop()
            await wait_for_health_status(503, a, b)
            for frames in (await read_all_frames(own), await read_all_frames(other)):
                assert get_terminal_reason(frames) == "store_error" and frames[-1].event_id is None
                assert get_event_ids(frames[:-1]) == list(range(1, len(frames)))
        await wait_until((directory / "exited").exists)
        assert parse_error(await b.post("/sessions")) == (503, "unavailable")

        redis.start()
        await wait_for_health_status(200, a, b)
        stored = parse_frames((await b.get(f"{path}/stream")).content)
        assert (
            get_terminal_reason(stored) == "store_error"
            and stored[: len(frames) - 1] == frames[:-1]
        )
        assert await get_last_message(b, path) == ("".join(get_payloads(stored)), "store_error")
        assert (
            get_terminal_reason(await send_message(b, path))
            == get_terminal_reason(await send_message(a, path))
            == "complete"
        )


async def test_a_draining_node_finishes_its_turns_and_other_nodes_continue(nodes, directory):
    async with open_http_client(nodes[0]) as a, open_http_client(nodes[1]) as b:
        path = await create_session_path(a)
        async with (
            open_send_stream(a, path, "talk"),
            open_stream(b, "GET", f"{path}/stream") as stream,
        ):
            await stream.read_frame()
            nodes[0].process.terminate()
            await wait_for_health_status(503, a)
            (directory / "finish").touch()
            assert get_terminal_reason(await read_all_frames(stream)) == "complete"
        await wait_until(lambda: nodes[0].process.poll() == 0)
        assert get_terminal_reason(await send_message(b, path)) == "complete"


async def test_hypercorns_workers_share_redis_and_all_drain(redis, directory):
    with HypercornProcess(
        "-w", 2, "served:app", cwd=directory, env={"TRIOFLUX_STORE": redis.url}
    ) as server:
        await wait_until(lambda: server.log.count("Running on") == 2)
        async with open_http_client(server, headers={"Connection": "close"}) as client:
            path = await create_session_path(client)
            runner = psutil.Process(int(get_payloads(await send_message(client, path))[0]))
            with pause_process(runner):  # so that the other worker takes the connections
                async with open_send_stream(client, path, "talk") as sent:
                    other = psutil.Process(int((await sent.read_frame()).payload))
            with pause_process(other):
                async with open_stream(client, "GET", f"{path}/stream") as stream:
                    other.resume()
                    await stream.read_until(b"more")
                    assert (await client.post(f"{path}/stop")).json() == {"stopped": True}
                    assert get_terminal_reason(await read_all_frames(stream)) == "stopped"

            async with open_send_stream(client, path, "talk") as stream:
                await stream.read_frame()
                server.process.terminate()
                # the idle worker has exited
                await wait_until(lambda: redis.client.hlen("trioflux:node_leases") == 1)
                await trio.sleep(1)
                (directory / "finish").touch()
                assert get_terminal_reason(await read_all_frames(stream)) == "complete"
        await wait_until(lambda: server.process.poll() is not None)
        assert server.process.returncode == 0 and "Traceback" not in server.log
        assert not redis.client.exists("trioflux:node_leases")


def get_startup_error(directory, *arguments, **variables):
    environment = ServerProcess(env=variables).env
    command = [sys.executable, "-m", *arguments]
    result = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, timeout=60
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result.stderr


@pytest.mark.parametrize("store", ["memory", "sessions.db"])
def test_hypercorns_workers_are_refused_on_a_store_that_cannot_be_shared(directory, store):
    command = ["hypercorn", "-k", "trio", "-w", "2", "-b", "127.0.0.1:0", "served:app"]
    assert "2 workers cannot share this store" in get_startup_error(
        directory, *command, TRIOFLUX_STORE=store
    )


def test_the_command_refuses_a_forgetful_redis_unless_allowed(directory):
    with RedisServer("--appendonly", "no") as redis:
        command = ["trioflux", "serve", "--port", "0", "--store", redis.url]
        assert "set `appendonly yes`" in get_startup_error(directory, *command)
        with ServerProcess("--store", redis.url, "--allow-forgetful-redis"):
            assert redis.client.hlen("trioflux:node_leases") == 1
