"""`kill -9` and power cuts at seeded points. KILL_POINTS=100 tool_run_counts the long version."""

import os
import random
import signal
import sys
from collections import Counter
from contextlib import suppress

import attrs
import httpx
import pytest
import trio

from support import records, shop_agent
from support.disk_faults import build_preload_environment, discard_unsynced_writes
from support.http_client import create_session_path, open_http_client, open_stream, parse_frames
from support.observation import get_event_ids, get_payloads, get_terminal_reason
from support.requirements import ROOT
from support.server import ServerProcess
from trioflux.models.http.request_body import make_body_cancel_safe
from trioflux.stores import SQLiteStore

KILL_POINT_COUNT = int(os.environ.get("KILL_POINTS", "4"))
SESSION_COUNT = 4


@attrs.define
class SimulatedClient:
    path: str
    received_frames: list = attrs.Factory(list)
    # The request that was in progress, which is repeated after a crash.
    pending: tuple | None = None
    request_count: int = 0

    def build_next_request(self):
        if self.received_frames and self.received_frames[-1].type == "interrupt":
            id = self.received_frames[-1].payload["interrupt_id"]
            return "resume", {"interrupt_id": id, "decision": "approve"}
        self.request_count += 1
        return "stream", {"content": "go", "turn_id": f"{self.path[-8:]}-{self.request_count}"}

    async def run_turn(self, client, on_frame=lambda: None):
        route, body = self.pending = self.pending or self.build_next_request()
        cursor = {"last-event-id": str(len(self.received_frames))}
        async with open_stream(
            client, "POST", f"{self.path}/{route}", json=body, headers=cursor
        ) as stream:
            assert stream.response.status_code == 200
            while self.pending:
                self.received_frames.append(frame := await stream.read_frame())
                self.pending = None if frame.is_terminal else self.pending
                on_frame()


async def run_turns_until_killed(server, simulated_clients, rng):
    remaining_frame_count, kill_event = rng.randrange(1, 14 * SESSION_COUNT), trio.Event()

    def on_frame():
        nonlocal remaining_frame_count
        if (remaining_frame_count := remaining_frame_count - 1) == 0:
            kill_event.set()

    async def run_turns(simulated_client):
        with suppress(httpx.TransportError):
            while True:
                await simulated_client.run_turn(client, on_frame)

    async def prepare_request(request):
        make_body_cancel_safe(request)

    hooks = {"request": [prepare_request]}
    async with (
        open_http_client(server, event_hooks=hooks) as client,
        trio.open_nursery() as nursery,
    ):
        for simulated_client in simulated_clients:
            nursery.start_soon(run_turns, simulated_client)
        await kill_event.wait()
        await trio.sleep(rng.choice([0, rng.random() * 0.01]))
        server.kill()


@pytest.mark.timeout(60 + 10 * KILL_POINT_COUNT)
@pytest.mark.parametrize("is_power_cut", [False, True], ids=["kill", "power cut"])
async def test_a_crashed_server_loses_no_frame_and_runs_no_tool_twice(is_power_cut, tmp_path):
    rng = random.Random(7)
    env = build_preload_environment(tmp_path) | {"SNAPSHOT_ON_SYNC": "1"} if is_power_cut else {}
    with ServerProcess("support.shop_agent:agent", "--replay-seconds", 10**5, env=env) as server:
        async with open_http_client(server) as client:
            simulated_clients = [
                SimulatedClient(await create_session_path(client)) for _ in range(SESSION_COUNT)
            ]
        for _ in range(KILL_POINT_COUNT):
            await run_turns_until_killed(server, simulated_clients, rng)
            if is_power_cut:
                discard_unsynced_writes(server.cwd / "trioflux.db")
            server.start()
        reason_counts = Counter()
        async with open_http_client(server) as client:
            for simulated_client in simulated_clients:
                await simulated_client.run_turn(client)
                while get_terminal_reason(simulated_client.received_frames[-1:]) != "complete":
                    await simulated_client.run_turn(client)
                log = []
                while data := (
                    await client.get(f"{simulated_client.path}/stream?after={len(log)}")
                ).content:
                    log += (turn := parse_frames(data))
                    reason_counts[get_terminal_reason(turn)] += 1
                assert log == simulated_client.received_frames and get_event_ids(log) == list(
                    range(1, len(log) + 1)
                )
                history = (await client.get(f"{simulated_client.path}/messages")).json()["messages"]
                history_text = "".join(m["content"] for m in history if m["role"] == "assistant")
                assert history_text == "".join(get_payloads(log))
                ping_response = await client.post(
                    f"{simulated_client.path}/stream", json={"content": "ping"}
                )
                assert get_payloads(parse_frames(ping_response.content)) == ["0 unanswered"]
        tool_run_counts = Counter((server.cwd / shop_agent.TOOL_LOG_FILENAME).read_text().split())
    assert set(tool_run_counts.values()) == {1} and any(
        id.startswith("refund") for id in tool_run_counts
    )
    assert reason_counts.keys() == {"complete", "interrupt", "server_lost"}
    assert reason_counts["server_lost"] >= KILL_POINT_COUNT


@pytest.mark.parametrize("is_power_cut", [False, True], ids=["kill", "power cut"])
async def test_a_server_killed_inside_a_checkpoint_starts_with_every_turn(is_power_cut, tmp_path):
    rng, content, completed_paths = random.Random(7), "x" * 180_000, []
    env = build_preload_environment(tmp_path) | {"SNAPSHOT_ON_SYNC": "1", "KILL_FILE": ".db"}
    for _ in range(max(KILL_POINT_COUNT // 4, 1)):
        # Once the file exists, only checkpoints write to it. One has about 900 writes.
        env["KILL_AT_WRITE"] = str(rng.randrange(50, 800))
        with ServerProcess("support.agents:echo_agent", cwd=tmp_path, env=env) as server:
            async with open_http_client(server) as client:
                with suppress(httpx.TransportError):
                    while True:
                        path = await create_session_path(client)
                        await client.post(f"{path}/stream", json={"content": content})
                        completed_paths.append(path)
            assert server.process.wait() == -signal.SIGKILL
        if is_power_cut:
            discard_unsynced_writes(tmp_path / "trioflux.db")
        del env["KILL_AT_WRITE"]
        with ServerProcess("support.agents:echo_agent", cwd=tmp_path, env=env) as server:
            async with open_http_client(server) as client:
                for path in completed_paths:
                    messages = (await client.get(f"{path}/messages")).json()["messages"]
                    assert [item["content"] for item in messages] == [content, content]
    assert completed_paths


WRITE_AND_CRASH = """
import os, sys, attrs, trio
from support import records
from trioflux.stores import choose_store

async def count_ticks():
    global tick_count
    while True:
        await trio.sleep(0.001)
        tick_count += 1

async def main():
    store = choose_store("trioflux.db", sqlite_sync=sys.argv[1] == "True")
    async with store.open(records.build_config()), trio.open_nursery() as nursery:
        await store.delete_session("missing")  # returns after the start-up checkpoint
        nursery.start_soon(count_ticks)
        await store.write(attrs.evolve(records.build_create_change("durable"), durable=True))
        await store.write(records.build_create_change("ordinary"))
        print(tick_count, flush=True)
        os._exit(0)

tick_count = 0
trio.run(main)
"""


@pytest.mark.parametrize(
    ("sync", "expected"), [(True, {"durable", "ordinary"}), (False, {"durable"})]
)
async def test_a_power_cut_loses_a_write_only_with_sync_off(sync, expected, tmp_path):
    env = os.environ | build_preload_environment(tmp_path)
    env |= {"SNAPSHOT_ON_SYNC": "1", "SYNC_DELAY_MS": "50", "PYTHONPATH": str(ROOT / "tests")}
    command = [sys.executable, "-c", WRITE_AND_CRASH, str(sync)]
    process = await trio.run_process(command, cwd=tmp_path, env=env, capture_stdout=True)
    assert int(process.stdout) > 5  # the event loop ran during the slow syncs
    discard_unsynced_writes(tmp_path / "trioflux.db")
    async with (store := SQLiteStore(tmp_path / "trioflux.db")).open(records.build_config()):
        assert {item.id for item in await store.list_sessions(None, 10, None)} == expected
