"""Tool calls that require approval."""

import pytest
import trio

import trioflux
from support.turns import read_turn, send_message
from trioflux import InvalidRequest, ModelAgent, Toolbox, ToolCall, tool
from trioflux.testing import Approve, Call, Reject, ScriptedModel, run_agent


class Shop:
    def __init__(self, *scripts, needs_approval=True):
        self.executed = []

        @tool(needs_approval=needs_approval)
        async def refund(order: str, amount: float = 500):
            self.executed.append((order, amount))
            await trio.sleep(1)
            return "refunded"

        @tool
        async def look():
            self.executed.append("look")

        self.tools = [refund, look]
        self.model = ScriptedModel(*scripts or [build_refund_call("A")], lambda prompt: "ok")
        self.agent = ModelAgent(self.model, tools=self.tools)


def build_refund_call(order, amount=5):
    return Call("refund", {"order": order, "amount": amount})


def test_approval_runs_the_call():
    shop = Shop()
    interrupted, approved = run_agent(shop.agent, "hi", Approve())
    assert interrupted.ending.payload["tool_call"] == interrupted.payloads("turn.tool_call")[0]
    assert [frame.type for frame in interrupted.frames] == ["turn.tool_call", "interrupt"]
    assert [frame.type for frame in approved.frames] == ["turn.tool_result", "content", "done"]
    assert shop.executed == [("A", 5)]


def test_model_receives_modified_arguments():
    shop = Shop()
    run_agent(shop.agent, "hi", Approve({"order": "A", "amount": 2}))
    assert shop.executed == [("A", 2)]
    assert '{"order":"A","amount":2}' in shop.model.prompts[-1].messages[-1].content


@pytest.mark.parametrize("next_input", [Reject(), "never mind"])
def test_rejection_or_new_message_does_not_run_the_call(next_input):
    shop = Shop()
    _, next_turn = run_agent(shop.agent, "hi", next_input)
    [result] = [message for message in shop.model.prompts[-1].messages if message.role == "tool"]
    assert (shop.executed, result.is_error, next_turn.text) == ([], True, "ok")


def test_approvals_are_requested_sequentially_and_other_calls_run_once():
    shop = Shop(
        [build_refund_call("A"), Call("look"), build_refund_call("B"), build_refund_call("C")]
    )
    *interrupted, last = run_agent(shop.agent, "hi", Approve(), Reject(), Approve())
    orders = [turn.ending.payload["tool_call"]["arguments"]["order"] for turn in interrupted]
    assert (orders, shop.executed) == (["A", "B", "C"], ["look", ("A", 5), ("C", 5)])
    assert (last.text, len(shop.model.prompts)) == ("ok", 2)


def test_invalid_arguments_do_not_request_approval():
    shop = Shop(Call("refund", {"amount": 5}))
    assert (run_agent(shop.agent, "hi")[0].reason, shop.executed) == ("complete", [])


async def is_large(amount):
    return amount > 100


@pytest.mark.parametrize(
    "predicate",
    [
        lambda amount: amount > 100,
        lambda order, amount: amount > 100,
        lambda arguments: arguments["amount"] > 100,
        lambda **arguments: arguments["amount"] > 100,
        is_large,
    ],
)
def test_predicate_receives_validated_arguments(predicate):
    calls = [
        build_refund_call("A", 5),
        build_refund_call("A", "500"),
        Call("refund", {"order": "A"}),
    ]
    reasons = [
        run_agent(Shop(call, needs_approval=predicate).agent, "hi")[0].reason for call in calls
    ]
    assert reasons == ["complete", "interrupt", "interrupt"]


def test_predicate_exception_requests_approval():
    shop = Shop(needs_approval=lambda amount: 1 / 0)
    assert (run_agent(shop.agent, "hi")[0].reason, shop.executed) == ("interrupt", [])


def test_stopped_approved_call_does_not_run_again():
    shop = Shop()
    _, stopped, _ = run_agent(shop.agent, "hi", Approve(stop_after=0.5), "and?")
    assert stopped.payloads("turn.tool_result")[0]["status"] == "unknown"
    assert shop.executed == [("A", 5)]


def test_approval_is_not_reused_for_a_call_with_the_same_id():
    shop = Shop()
    toolbox = Toolbox(shop.tools)

    async def agent(turn):
        await toolbox.run(turn)
        await turn.end_step([ToolCall("same", "refund", {"order": "A"})])
        await toolbox.run(turn)

    assert [turn.reason for turn in run_agent(agent, "hi", Approve())] == ["interrupt"] * 2
    assert len(shop.executed) == 1


async def test_invalid_modified_arguments_leave_the_approval_pending(autojump_clock):
    shop = Shop()
    async with trioflux.open_runtime(shop.agent) as runtime:
        session = await runtime.create_session()
        interrupt_id = (await send_message(session)).ending.payload["interrupt_id"]
        with pytest.raises(InvalidRequest, match="amount"):
            await read_turn(
                session, session.resume(interrupt_id, "approve", {"order": "A", "amount": "x"})
            )
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(read_turn, session, session.resume(interrupt_id, "approve"))
    assert shop.executed == [("A", 5)]


def test_toolbox_validates_modified_arguments_without_check_arguments():
    shop = Shop()

    async def agent(turn):
        await shop.agent(turn)

    _, turn = run_agent(agent, "hi", Approve({"amount": "x"}))
    assert (turn.payloads("turn.tool_result")[0]["status"], shop.executed) == ("not_run", [])


async def test_one_shot_turn_ends_with_approval_required():
    shop = Shop()
    async with trioflux.open_runtime(shop.agent) as runtime, runtime.one_shot("hi") as frames:
        ending = [frame async for frame in frames][-1]
    assert (ending.payload["code"], shop.executed) == ("approval_required", [])
