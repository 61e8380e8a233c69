"""A turn's question to its user, and the answer that starts the next turn."""

from typing import Any, Literal

import attrs

from trioflux.core.messages import ToolCall, Usage

InterruptKind = Literal["approval", "client_tool"]


@attrs.frozen
class ClientTool:
    """A tool that the client runs. `parameters` is the JSON Schema of its arguments."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = attrs.Factory(lambda: {"type": "object", "properties": {}})


@attrs.frozen
class Interrupt:
    """The question that the turn `turn_id` ended with."""

    id: str
    kind: InterruptKind
    call: ToolCall
    turn_id: str
    usage: Usage = attrs.Factory(Usage)
    # If a sub-agent asked: the calls that lead to it, outermost first.
    subagent_call_ids: tuple[str, ...] = ()
    # The turn's, for a decision that brings none of its own.
    context: Any = None
    client_tools: tuple[ClientTool, ...] = ()

    def to_payload(self) -> dict[str, Any]:
        """Return the payload of the `interrupt` frame."""
        payload = {
            "interrupt_id": self.id,
            "kind": self.kind,
            "tool_call": self.call.to_json(),
            "usage": self.usage.to_json(),
        }
        if self.subagent_call_ids:
            payload["subagent_call_ids"] = list(self.subagent_call_ids)
        return payload


@attrs.frozen
class Decision:
    """The answer about `call`.

    For an approval, `modified_args` replaces the call's arguments if given, and `reason` explains
    a rejection. For a client tool, the answer is `result`, or else the text `error`.
    """

    call: ToolCall
    approved: bool
    modified_args: dict[str, Any] | None = None
    reason: str | None = None
    kind: InterruptKind = "approval"
    result: Any = None
    error: str | None = None
    subagent_call_ids: tuple[str, ...] = ()

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments to run the call with."""
        return self.call.arguments if self.modified_args is None else self.modified_args
