"""Identity, state, client tools, steering and handover through the native routes."""

import httpx
import pytest
import trio

import trioflux
from support.agents import approval_agent, echo_agent
from support.http_client import (
    create_session_path,
    open_http_client,
    open_stream,
    parse_error,
    parse_frames,
)
from support.server import open_test_server
from trioflux.web.auth import mint_token
from trioflux.web.settings import Settings

SECRET = "s" * 32


def authenticate(request):
    return request.headers["User"]


async def post_for_frames(client, path, **body):
    response = await client.post(path, json=body)
    assert response.status_code == 200, response.text
    return parse_frames(response.content)


async def test_a_first_message_creates_one_session_per_user_and_turn_id():
    async with (
        open_test_server(echo_agent, authenticate=authenticate) as server,
        open_http_client(server, headers={"User": "ann"}) as client,
    ):
        body = {"content": "a|b", "turn_id": "t", "history": [{"role": "user", "content": "old"}]}
        first, repeated = [await client.post("/sessions/stream", json=body) for _ in range(2)]
        other = await client.post("/sessions/stream/", json=body, headers={"User": "bob"})
        ended = await client.post("/sessions/stream?after=3", json=body)
        session_id = first.headers["trioflux-session-id"]
        assert first.content == repeated.content and ended.status_code == 204
        assert [
            response.headers["trioflux-session-id"] == session_id
            for response in (repeated, ended, other)
        ] == [True, True, False]
        changed = await client.post("/sessions/stream", json=body | {"content": "c"})
        assert parse_error(changed) == (409, "conflict")
        assert (await client.post("/sessions/stream", json={"content": ""})).status_code == 400
        assert [s["id"] for s in (await client.get("/sessions")).json()["sessions"]] == [session_id]
        messages = (await client.get(f"/sessions/{session_id}/messages")).json()["messages"]
        assert [message["content"] for message in messages] == ["old", "a|b", "ab"]


@pytest.mark.parametrize("path", ["/sessions/stream", "/chat"])
async def test_claims_token_and_context_reach_the_turn(path):
    received = []

    async def agent(turn):
        received.append((turn.claims["sub"], turn.access_token, turn.context))

    token = mint_token(Settings(jwt_secret=SECRET), "ann", 600)
    async with (
        open_test_server(agent, jwt_secret=SECRET) as server,
        open_http_client(server, headers={"Authorization": f"bearer {token}"}) as client,
    ):
        await client.post(path, json={"content": "a", "message": "a", "context": {"page": 2}})
        assert received == [("ann", token, {"page": 2})]
        assert (await client.get("/me")).json() == {"user": "ann"}
        assert (await client.get("/me", headers={"Authorization": ""})).status_code == 401


async def test_state_metadata_order_and_superseded_messages():
    async def agent(turn):
        turn.state.update(items=[*turn.state.get("items", []), turn.content], _private=1)

    async with open_test_server(agent) as server, open_http_client(server) as client:
        assert (await client.get("/me")).json() == {"user": None}
        path, later_path = await create_session_path(client), await create_session_path(client)
        await post_for_frames(client, f"{path}/stream", content="a")
        await post_for_frames(client, f"{path}/stream", content="b", message_id="m")
        await post_for_frames(client, f"{path}/stream", content="B2", rewind_to="m")
        assert (await client.get(f"{path}/state")).json() == {"state": {"items": ["a", "B2"]}}
        messages = (await client.get(f"{path}/messages?superseded=true")).json()["messages"]
        assert [(m["content"], m.get("superseded")) for m in messages if m["role"] == "user"] == [
            *(("a", None), ("b", True), ("B2", None))
        ]
        await client.patch(path, json={"metadata": {"pinned": True}})
        session = (await client.patch(path, json={"title": "List"})).json()
        assert (session["title"], session["metadata"]) == ("List", {"pinned": True})
        for order, expected in (("created", later_path), ("Updated", path)):
            sessions = (await client.get(f"/sessions?order={order}")).json()["sessions"]
            assert f"/sessions/{sessions[0]['id']}" == expected
        assert (await client.get("/sessions?order=title")).status_code == 400


@pytest.mark.parametrize(
    "answer, status",
    [({"result": {"a": 1}}, "ok"), ({"result": None}, "ok"), ({"error": "x"}, "error")],
)
async def test_a_client_tool_is_answered_with_a_result_or_an_error(answer, status):
    async def agent(turn):
        if turn.decision is None:
            await turn.end_step([trioflux.ToolCall("c1", turn.client_tools[0].name)])
            await turn.interrupt(turn.open_calls[0], kind="client_tool")

    async with open_test_server(agent) as server, open_http_client(server) as client:
        path = await create_session_path(client)
        frames = await post_for_frames(
            client, f"{path}/stream", content="a", client_tools=[{"name": "select"}]
        )
        interrupt = {"interrupt_id": frames[-1].payload["interrupt_id"]}
        assert (await client.post(f"{path}/resume", json=interrupt)).status_code == 400
        result = (await post_for_frames(client, f"{path}/resume", **interrupt, **answer))[0].payload
        assert (result["name"], result["status"]) == ("select", status)
        assert result["result"] == next(iter(answer.values()))


async def test_a_rejection_carries_its_reason_and_turn_id():
    async with open_test_server(approval_agent) as server, open_http_client(server) as client:
        path = await create_session_path(client)
        interrupt = (await post_for_frames(client, f"{path}/stream", content="a"))[-1].payload
        body = {"decision": "reject", "reason": "too much", "turn_id": "decision"}
        frames = await post_for_frames(client, f"{path}/resume", **interrupt, **body)
        assert "too much" in frames[0].payload["result"]
        assert (await client.get(path)).json()["turn_id"] == "decision"


@pytest.mark.parametrize("code, status", [("no_credit", 500), ("rate_limited", 429)])
async def test_a_turn_errors_code_and_retry_after_reach_a_json_reply(code, status):
    async def agent(turn):
        raise trioflux.TurnError("later", code=code, retry_after=6.5)

    async with open_test_server(agent) as server, open_http_client(server) as client:
        response = await client.post("/chat", json={"message": "a", "stream": False})
    assert parse_error(response) == (status, code)
    assert (response.headers["retry-after"], response.json()["error"]["retry_after"]) == ("7", 6.5)


@pytest.mark.parametrize("http2", [False, True])
async def test_a_stream_that_is_handed_over_is_aborted(tmp_path, http2):
    @trioflux.resumable
    async def agent(turn):
        await turn.emit("a")
        await trio.sleep_forever()

    async with (
        open_test_server(agent, store=tmp_path / "db") as server,
        open_http_client(server, http2=http2) as client,
        open_stream(client, "POST", "/sessions/stream", json={"content": "a"}) as stream,
    ):
        await stream.read_frame()
        await server.runtime.drain(0)
        with pytest.raises(httpx.RemoteProtocolError):
            await stream.read_remaining_frames()
        assert [frame.type for frame in parse_frames(stream.data)] == ["content"]
