"""The demo and the support example."""

import copy
import json

import httpx
import pytest

from support.server import ServerProcess
from support.upstream import Call, open_threaded_model_server
from trioflux.agents import demo
from trioflux.core.sse import Parser
from trioflux.examples import support
from trioflux.testing import Approve, Reject, run_agent


def post_and_read_frames(server, path, **body):
    response = httpx.post(server.url + path, json=body, timeout=30)
    return [json.loads(event.data) for event in Parser().feed(response.content)]


def assert_refund_survives_a_crash(server):
    session = "/sessions/" + httpx.post(f"{server.url}/sessions").json()["id"]
    frames = post_and_read_frames(server, f"{session}/stream", content="Please refund A1001")
    lookup_result, interrupt = (
        frame["payload"] for frame in frames if frame["type"] in ("turn.tool_result", "interrupt")
    )
    assert lookup_result["result"]["paid"] == 30
    assert interrupt["tool_call"]["arguments"] == {"order": "A1001", "amount": 30}
    server.kill()
    server.start()
    decision = {"interrupt_id": interrupt["interrupt_id"], "decision": "approve"}
    result, *_, done = post_and_read_frames(server, f"{session}/resume", **decision)
    assert result["payload"]["result"] == "Refunded $30.00 on order A1001."
    assert done["payload"]["reason"] == "complete"


def test_support_agent_runs_from_the_command_line():
    with ServerProcess("trioflux.examples.support:agent") as server:
        assert_refund_survives_a_crash(server)


def test_support_tools_work_with_a_remote_model():
    order = {"order": "A1001"}
    steps = Call("look_up_order", order), Call("refund", {**order, "amount": 30}), "Done."
    with open_threaded_model_server(*steps) as upstream:
        model = "--model", "m", "--base-url", upstream.url
        with ServerProcess(*model, "--tools", "trioflux.examples.support") as server:
            assert_refund_survives_a_crash(server)
    roles = [message["role"] for message in upstream.requests[-1].json["messages"]]
    assert roles == ["user", "assistant", "tool", "assistant", "tool"]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (["hello"], "I run on a script"),
        (["where is a1002?"], "on its way"),
        (["where is A9999?"], "no order A9999"),
        (["refund A1001", Reject()], "not approved"),
        (["refund A1001", Approve({"order": "A1001", "amount": 5})], "Refunded $5.00"),
        (["refund A1001", Approve({"order": "A1001", "amount": 99})], "only $30.00"),
        (["refund A1001", Approve(), "refund A1001"], "already been refunded"),
    ],
)
def test_support_agent_replies(monkeypatch, inputs, expected):
    monkeypatch.setattr(support, "ORDERS", copy.deepcopy(support.ORDERS))
    assert expected in run_agent(support.agent, *inputs)[-1].text


@pytest.mark.parametrize(
    ("inputs", "expected", "frame_type"),
    [
        (["你好"], "scripted demo agent", "done"),
        (["Markdown, please"], "```python", "done"),
        (["think"], "scripted", "reasoning"),
        (["What time is it?"], "UTC", "turn.tool_result"),
        (["email"], "scripted", "interrupt"),
        (["email", Approve({"to": "a@example.com", "subject": "S"})], "a@example.com", "done"),
        (["email", Reject()], "did not run", "done"),
        (["count"], "600.", "done"),
        (["fail"], "scripted", "error"),
    ],
)
def test_demo_agent_replies(inputs, expected, frame_type):
    turn = run_agent(demo.agent, *inputs)[-1]
    assert (expected in turn.text, bool(turn.payloads(frame_type))) == (True, True)
