"""Tools that the client runs, `ask_user`, rejection reasons and the client's context."""

import pytest

from trioflux import ConfigError, ModelAgent, ask_user, tool
from trioflux.testing import Answer, Approve, Call, Reject, ScriptedModel, Send, run_agent


@tool(runs_on="client")
def get_selection(limit: int = 10) -> str:
    raise AssertionError("a client tool's function must not run")


@tool
async def add(a: int, b: int) -> int:
    return a + b


@tool(needs_approval=True)
async def pay() -> str:
    return "paid"


def list_results(messages):
    return [(m.name, m.status, m.content) for m in messages if m.role == "tool"]


def get_question(result):
    return result.ending.payload["kind"], result.ending.payload["tool_call"]["name"]


def test_server_calls_run_first_and_interrupts_follow_in_call_order():
    calls = [Call("get_selection"), Call("pay"), Call("add", {"a": 1, "b": 2})]
    model = ScriptedModel([*calls, Call("ask_user", {"question": "Why?"})], "ok")
    agent = ModelAgent(model, tools=[get_selection, add, pay, ask_user])
    *asked, final = run_agent(agent, "hi", Answer({"a": 1}), Approve(), Answer(error="closed"))
    assert list(map(get_question, asked)) == [
        ("client_tool", "get_selection"),
        ("approval", "pay"),
        ("client_tool", "ask_user"),
    ]
    assert list_results(asked[0].messages) == [("add", "ok", "3")]
    assert final.text == "ok"
    assert list_results(model.prompts[-1].messages) == [
        ("get_selection", "ok", '{"a":1}'),
        ("pay", "ok", "paid"),
        ("add", "ok", "3"),
        ("ask_user", "error", "closed"),
    ]


@pytest.mark.parametrize(
    "call",
    [
        Call("get_selection", {"limit": "many"}),
        Call("ask_user", {"choices": ["a"]}),
        Call("ask_user", {"question": "Which?", "choices": "a"}),
        Call("highlight", "{broken"),
    ],
)
def test_invalid_arguments_go_back_to_the_model_and_not_to_the_client(call):
    agent = ModelAgent(ScriptedModel(call, "ok"), tools=[get_selection, ask_user])
    [result] = run_agent(agent, Send("hi", client_tools=[{"name": "highlight"}]))
    assert (result.reason, result.messages[2].status) == ("complete", "not_run")


def test_client_tools_are_offered_for_their_turn_and_never_shadow_the_servers():
    model = ScriptedModel([Call("add", {"a": 1, "b": 2}), Call("highlight")], "ok", "later")
    client_tools = [{"name": "add", "description": "fake"}, {"name": "highlight"}]
    asked, _, _ = run_agent(
        ModelAgent(model, tools=[add]), Send("hi", client_tools=client_tools), Answer(), "next"
    )
    assert get_question(asked) == ("client_tool", "highlight")
    assert list_results(asked.messages) == [("add", "ok", "3")]
    assert model.prompts[0].tools[0] is add
    offered_names = [[spec.name for spec in prompt.tools] for prompt in model.prompts]
    assert offered_names == [["add", "highlight"], ["add", "highlight"], ["add"]]


def test_new_message_closes_a_pending_client_tool():
    agent = ModelAgent(ScriptedModel(Call("get_selection"), "ok"), tools=[get_selection])
    _, result = run_agent(agent, "hi", "never mind")
    assert (result.text, result.messages[2].is_error) == ("ok", True)


def test_model_is_told_the_reason_for_a_rejection():
    model = ScriptedModel(Call("pay"), "ok")
    run_agent(ModelAgent(model, tools=[pay]), "hi", Reject("too expensive"))
    [(_, status, content)] = list_results(model.prompts[-1].messages)
    assert status == "rejected" and content.endswith("too expensive")


def test_invalid_options_are_refused():
    with pytest.raises(ConfigError, match="cannot have needs_approval"):
        tool(lambda: None, name="a", runs_on="client", needs_approval=True)
    with pytest.raises(ConfigError, match="runs_on must be one of"):
        tool(runs_on="browser")
    with pytest.raises(ConfigError, match="must be async"):
        tool(lambda: None, name="a", runs_on="asyncio")


def test_context_entries_precede_the_user_message_and_are_not_stored():
    model = ScriptedModel("zero", Call("pay"), "one", "two")
    context = {"context": [{"description": "page", "value": "a\nb"}], "other": "hidden"}
    *_, last = run_agent(
        ModelAgent(model, system="rules", tools=[pay]),
        "first",
        Send("second", context=context),
        Approve(),
        "third",
    )
    for prompt in model.prompts[1:3]:
        heading, entries, _, content = prompt.messages[2].content.split("\n")
        assert (prompt.system, prompt.messages[0].content) == ("rules", "first")
        assert "untrusted" in heading
        assert (entries, content) == ('[{"description":"page","value":"a\\nb"}]', "second")
    assert model.prompts[3].messages[2].content == last.messages[2].content == "second"


@pytest.mark.parametrize("context", [[1], "text", {"context": 1}, {"context": [1, {}]}, {"a": 1}])
def test_context_of_another_form_does_not_reach_the_model(context):
    model = ScriptedModel("ok")
    run_agent(ModelAgent(model), Send("hi", context=context))
    assert [message.content for message in model.prompts[0].messages] == ["hi"]
