import logging

import trio
from prometheus_client.parser import text_string_to_metric_families

from support.agents import ControllableAgent, counting_agent
from support.http_client import (
    create_session_path,
    open_http_client,
    open_stream,
    parse_error,
    parse_frames,
)
from support.observation import get_event_ids, get_terminal_reason, wait_until
from support.server import open_test_server


async def read_metrics(client):
    families = text_string_to_metric_families((await client.get("/metrics")).text)
    samples = [sample for family in families for sample in family.samples]
    return {
        " ".join([sample.name.removeprefix("trioflux_"), *sample.labels.values()]): sample.value
        for sample in samples
    }


async def test_metrics_record_a_stopped_turn():
    controllable_agent = ControllableAgent()

    async def agent(turn):
        turn.meter().output_tokens = 7
        await controllable_agent(turn)

    async with open_test_server(agent) as server, open_http_client(server) as client:
        path = await create_session_path(client)
        session = server.runtime.session(path.rpartition("/")[2])
        async with session.stream("flood"):
            await wait_until(lambda: session.statistics().agent_blocked)
            running = await read_metrics(client)
            await client.post(f"{path}/stop")
        await client.get(f"{path}/stream")
        with trio.fail_after(10):
            while not (ended := await read_metrics(client))["loop_lag_seconds_count"]:
                pass
    assert (running["live_turns"], running["readers"]) == (1, 1)
    assert (ended["live_turns"], ended["readers"], ended["tokens_total output"]) == (0, 0, 7)
    for name in ("turns_total stopped", "replays_total", "stop_latency_seconds_count"):
        assert (running.get(name, 0), ended[name]) == (0, 1)
    assert ended["time_to_first_token_seconds_count"] == 1
    assert ended["channel_blocked_seconds_total"] > 0


async def test_each_turn_logs_one_line_without_message_text(caplog):
    caplog.set_level(logging.INFO, "trioflux")
    async with open_test_server(ControllableAgent()) as server:
        session = await server.runtime.create_session()
        async with session.stream("flood", turn_id="a 'b"):
            await session.stop()
    (line,) = [record.message for record in caplog.records if record.name == "trioflux"]
    assert session.id in line and '"a \'b"' in line and "stopped" in line and "flood" not in line


async def test_turns_over_max_live_turns_get_503_and_the_others_complete():
    gate, responses = trio.Event(), []

    async def agent(turn):
        await gate.wait()
        await counting_agent(turn)

    async def send(client, path):
        responses.append(await client.post(f"{path}/stream", json={"content": "200"}))

    async with (
        open_test_server(agent, max_live_turns=40) as server,
        open_http_client(server) as client,
    ):
        paths = [await create_session_path(client) for _ in range(80)]
        async with trio.open_nursery() as nursery:
            for path in paths:
                nursery.start_soon(send, client, path)
            await wait_until(lambda: len(responses) == 40)
            assert (await client.get("/healthz")).status_code == 200
            gate.set()
    for refused in responses[:40]:
        assert parse_error(refused) == (503, "unavailable") and refused.headers["retry-after"]
    for accepted in responses[40:]:
        assert get_event_ids(parse_frames(accepted.content)) == list(range(1, 202))


async def test_while_draining_health_fails_but_reconnects_and_stops_work():
    async with (
        open_test_server(ControllableAgent(), drain_seconds=60) as server,
        open_http_client(server) as client,
    ):
        path = await create_session_path(client)
        async with open_stream(client, "POST", f"{path}/stream", json={"content": "hang"}):
            server.shutdown.set()
            await wait_until(lambda: server.runtime.statistics().draining)
        assert parse_error(await client.get("/healthz")) == (503, "unavailable")
        assert parse_error(await client.post("/chat", json={"message": "x"})) == (
            503,
            "unavailable",
        )
        async with open_stream(client, "GET", f"{path}/stream") as stream:
            assert (await client.post(f"{path}/stop")).json() == {"stopped": True}
            assert get_terminal_reason(await stream.read_remaining_frames()) == "stopped"
