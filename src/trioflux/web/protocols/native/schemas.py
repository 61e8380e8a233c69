"""The bodies and queries of the native routes. `/openapi.json` is generated from them."""

from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from trioflux.core.messages import DecisionType, Message
from trioflux.core.requests import NO_RESULT, IfBusy
from trioflux.runtime.runtime import MAX_PAGE_SIZE
from trioflux.stores.base import SessionOrder

# These are strings in any letter case, which the runtime validates.
_IfBusy = Annotated[str, Meta(extra_json_schema={"enum": list(get_args(IfBusy))})]
_Decision = Annotated[str, Meta(extra_json_schema={"enum": list(get_args(DecisionType))})]
_Order = Annotated[str, Meta(extra_json_schema={"enum": list(get_args(SessionOrder))})]
_PageSize = Annotated[int, Meta(extra_json_schema={"minimum": 1, "maximum": MAX_PAGE_SIZE})]
_Count = Annotated[int, Meta(extra_json_schema={"minimum": 0})]


class HistoryMessage(msgspec.Struct):
    """Text only, so that a client cannot supply a system prompt or a tool result."""

    role: Literal["user", "assistant"]
    content: str
    id: str = ""


class ToolDefinition(msgspec.Struct):
    """A tool that the client runs. `parameters` is the JSON Schema of its arguments."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class CreateBody(msgspec.Struct):
    history: list[HistoryMessage] | None = None


class UpdateBody(msgspec.Struct):
    title: str | None = None
    metadata: dict[str, Any] | None = None


class SendBody(msgspec.Struct):
    content: str
    attachment_ids: list[str] | None = None
    turn_id: str | None = None
    if_busy: _IfBusy | None = None
    detach_seconds: float | None = None
    message_id: str | None = None
    rewind_to: str | None = None
    context: Any = None
    client_tools: list[ToolDefinition] | None = None


class FirstSendBody(SendBody):
    history: list[HistoryMessage] | None = None


class ResumeBody(msgspec.Struct):
    """Has `decision` for an approval, and `result` or `error` for a client tool."""

    interrupt_id: str
    decision: _Decision | None = None
    modified_args: dict[str, Any] | None = None
    reason: str | None = None
    result: Any = NO_RESULT
    error: str | None = None
    turn_id: str | None = None
    detach_seconds: float | None = None
    context: Any = None
    client_tools: list[ToolDefinition] | None = None


class StopBody(msgspec.Struct):
    turn_id: str | None = None


class SessionsQuery(msgspec.Struct):
    limit: _PageSize = 50
    cursor: str | None = None
    order: _Order = "created"


class MessagesQuery(msgspec.Struct):
    last: _Count | None = None
    superseded: bool = False


class CursorQuery(msgspec.Struct):
    after: str | None = None


class TurnQuery(CursorQuery):
    turn_id: str | None = None


class UploadQuery(msgspec.Struct):
    name: str = ""


class StopReply(msgspec.Struct):
    stopped: bool


class StateReply(msgspec.Struct):
    state: dict[str, Any]


class MessageList(msgspec.Struct):
    messages: list[Message]


class UserReply(msgspec.Struct):
    """`user` is null if the server has no authentication."""

    user: str | None
