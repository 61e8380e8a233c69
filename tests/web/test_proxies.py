"""The service behind real nginx: access control, slow responses, and an SDK's automatic retries."""

import time
from functools import partial

import httpx
import openai
import pytest
import trio

from support.agents import echo_agent
from support.http_client import open_http_client, parse_error
from support.nginx import run_nginx
from support.server import open_test_server
from trioflux import ToolCall, TurnError
from trioflux.stores import MemoryStore
from trioflux.web.internal_records import InternalRecords

MESSAGES = [{"role": "user", "content": "pay"}]


class SlowToolAgent:
    def __init__(self, seconds):
        self.seconds, self.call_count = seconds, 0

    async def __call__(self, turn):
        await turn.end_step([call := ToolCall("c", "pay")])
        turn.begin_call(call)
        self.call_count += 1
        await trio.sleep(self.seconds)
        if turn.content == "fail":
            raise TurnError("the payment failed")
        await turn.add_result(call, "ok")
        await turn.emit("paid")


async def create_completion(url, **options):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", **options) as client:
        create = partial(client.chat.completions.create, model="any", messages=MESSAGES)
        return await trio.to_thread.run_sync(create)


@pytest.mark.parametrize("is_allowed", [False, True])
async def test_stock_nginx_is_refused_without_authentication(is_allowed):
    options = {"allow_host": "*", "allow_unauthenticated_network": is_allowed}
    async with (
        open_test_server(echo_agent, **options) as server,
        httpx.AsyncClient(trust_env=False) as client,
    ):
        # The default before nginx 1.29.7.
        with run_nginx(server.url, proxy_directives="proxy_http_version 1.0;") as url:
            response = await client.get(f"{url}/sessions")
    assert response.status_code == (200 if is_allowed else 403)
    assert is_allowed or "HTTP/1.0" in response.json()["error"]["message"]


async def test_the_shipped_nginx_file_serves_only_local_clients_without_authentication():
    # Makes nginx treat the header's value as the address of its peer.
    directives = "set_real_ip_from 127.0.0.1; real_ip_header Test-Peer;"
    async with open_test_server(echo_agent) as server, httpx.AsyncClient(trust_env=False) as client:
        with run_nginx(server.url, directives=directives) as url:
            assert (await client.get(f"{url}/sessions")).status_code == 200
            headers = {"Test-Peer": "192.0.2.7", "X-Forwarded-For": "127.0.0.1"}
            response = await client.get(f"{url}/sessions", headers=headers)
            assert parse_error(response) == (403, "forbidden")


async def test_every_forwarded_address_must_be_loopback():
    async with open_test_server(echo_agent) as server, open_http_client(server) as client:
        for headers, expected_status in [
            ([("X-Forwarded-For", "127.0.0.1:5000, ::1, [::1]:80")], 200),
            ([("Forwarded", 'For="[::1]:80";proto=https, for=127.0.0.1')], 200),
            ([("X-Real-IP", "::ffff:127.0.0.1")], 200),
            ([("x-real-ip", "192.0.2.7")], 403),
            ([("X-Forwarded-For", "127.0.0.1"), ("X-Forwarded-For", "2001:db8::1")], 403),
            ([("X-Forwarded-For", '"127.0.0.1:1, 192.0.2.7')], 403),
            ([("Forwarded", "for=127.0.0.1, for=192.0.2.7")], 403),
            ([("Forwarded", "for=_hidden")], 403),
            ([("Forwarded", "proto=https")], 403),
        ]:
            response = await client.get("/sessions", headers=headers)
            assert response.status_code == expected_status, headers


async def test_a_tool_that_outlasts_the_proxys_timeout_runs_once_and_answers():
    agent = SlowToolAgent(1.5)
    async with open_test_server(agent, heartbeat_seconds=0.1) as server:
        with run_nginx(server.url, directives="proxy_read_timeout 1s;") as url:
            assert (await create_completion(url)).choices[0].message.content == "paid"
            async with httpx.AsyncClient(trust_env=False) as client:
                reply = await client.post(f"{url}/chat", json={"message": "a", "stream": False})
    assert (reply.json()["content"], agent.call_count) == ("paid", 2)


@pytest.mark.parametrize(("headers", "status"), [({}, 500), ({"X-Real-IP": "127.0.0.1"}, 200)])
async def test_a_late_failure_loses_its_status_only_behind_a_proxy(headers, status):
    async with (
        open_test_server(SlowToolAgent(0.2), heartbeat_seconds=0.05) as server,
        open_http_client(server, headers=headers) as client,
    ):
        reply = await client.post("/chat", json={"message": "fail", "stream": False})
    assert parse_error(reply) == (status, "agent_error")


async def test_an_automatic_retry_after_a_timeout_does_not_run_the_tool_again(tmp_path):
    agent = SlowToolAgent(60)
    async with open_test_server(agent, store=tmp_path / "db") as server:
        with pytest.raises(openai.ConflictError, match="called a tool"):
            await create_completion(server.url, timeout=1)
    assert agent.call_count == 1
    agent.seconds = 0
    async with (
        open_test_server(agent, store=tmp_path / "db") as server,
        open_http_client(server) as client,
    ):
        # The record outlives the process, and affects only retries of the same request.
        for messages, retry_count, expected_status in [
            (MESSAGES, "1", 409),
            (MESSAGES, "0", 200),
            (MESSAGES * 2, "1", 200),
        ]:
            response = await client.post(
                "/v1/chat/completions",
                json={"messages": messages},
                headers={"X-Stainless-Retry-Count": retry_count},
            )
            assert response.status_code == expected_status
        assert (await client.get("/sessions")).json()["sessions"] == []


async def test_internal_records_expire_from_their_last_write(monkeypatch):
    async with open_test_server(echo_agent, store=MemoryStore()) as server:
        records, now = InternalRecords(server.runtime.store, "test"), time.time()
        await records.put("old", "a")
        await records.put("renewed", "b")
        monkeypatch.setattr(time, "time", lambda: now + 100)
        await records.put("renewed", "c")
        assert (await records.get("old"), await records.get("old", 50)) == ("a", None)
        await records.delete_expired(50)
        assert (await records.get("old"), await records.get("renewed")) == (None, "c")
