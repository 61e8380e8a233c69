"""What the protocols have in common about an `interrupt` frame's payload, and its answer."""

from typing import Any, TypedDict

from trioflux.core.messages import DecisionType

Json = dict[str, Any]

_QUESTION_TOOL = "ask_user"


class Answer(TypedDict, total=False):
    """The arguments of `Session.resume` that answer an interrupt."""

    decision: DecisionType
    modified_args: Json | None
    reason: str | None
    result: Any
    error: str


def is_client_tool(interrupt: Json) -> bool:
    """Return whether `interrupt` waits for a tool's result. Those of 0.1.0 have no kind."""
    return interrupt.get("kind") == "client_tool"


def is_question(interrupt: Json) -> bool:
    """Return whether `interrupt` is a call of `trioflux.ask_user`."""
    return is_client_tool(interrupt) and interrupt["tool_call"]["name"] == _QUESTION_TOOL


def join_call_ids(*call_ids: str) -> str:
    """Return the id that clients see for a sub-agent's call, whose own id may not be unique."""
    return "/".join(call_ids)


def get_displayed_call(interrupt: Json) -> Json:
    """Return the call that `interrupt` asks about, with the id that clients see."""
    call: Json = interrupt["tool_call"]
    return call | {"id": join_call_ids(*interrupt.get("subagent_call_ids", ()), call["id"])}


def parse_question(interrupt: Json) -> tuple[str, list[str]]:
    """Return the text and the choices of the question `interrupt`."""
    arguments = interrupt["tool_call"]["arguments"]
    choices = arguments.get("choices")
    choices = choices if isinstance(choices, list) else []
    return str(arguments.get("question", "")), list(map(str, choices))


def build_answer_schema(choices: list[str]) -> Json:
    """Return the JSON Schema of the form for a question with `choices`, which may be empty."""
    answer = {"type": "string", "title": "Answer", **({"enum": choices} if choices else {})}
    return {"type": "object", "properties": {"answer": answer}, "required": ["answer"]}


def parse_form_answer(form: Any) -> Answer:
    """Return the answer in a question's `form`, or in a bare value. None declines to answer."""
    answer = form.get("answer", form or None) if isinstance(form, dict) else form
    return Answer(error="The user declined to answer.") if answer is None else Answer(result=answer)
