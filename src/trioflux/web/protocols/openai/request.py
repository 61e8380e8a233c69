"""Parses a request to OpenAI's chat completions."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

import attrs
import msgspec

from trioflux.core.errors import InvalidRequest
from trioflux.core.messages import Message, ToolCall
from trioflux.web.protocols.client_history import ClientFile
from trioflux.web.protocols.translator import Json

# A client's system message reaches the model as a user message, never as the system prompt.
_INSTRUCTIONS_PREFIX = "My instructions for this conversation:\n\n"

_Count = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
_Penalty = Annotated[float, msgspec.Meta(ge=-2, le=2)]
# These are passed to an agent that supports them.
_SAMPLING_TYPES: dict[str, Any] = {
    "temperature": Annotated[float, msgspec.Meta(ge=0, le=2)],
    "top_p": Annotated[float, msgspec.Meta(ge=0, le=1)],
    "frequency_penalty": _Penalty,
    "presence_penalty": _Penalty,
    "seed": Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)],
    "max_tokens": _Count,
    "max_completion_tokens": _Count,
    "stop": str | list[str],
    "response_format": dict[str, Any],
}
# Clients send empty and default values routinely, so these are always accepted.
_EMPTY_VALUES: tuple[Any, ...] = (None, "", [], {})
_DEFAULT_VALUES: dict[str, tuple[Any, ...]] = {
    "temperature": (1,),
    "top_p": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    "tool_choice": ("auto", "none"),
    "function_call": ("auto", "none"),
}
_IGNORED_FIELDS = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("parallel_tool_calls", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}


class InvalidField(InvalidRequest):
    """The request's field `param` is invalid or unsupported."""

    def __init__(self, param: str, reason: str) -> None:
        self.param = param[:100]
        super().__init__(f"{self.param}: {reason}")


class _ImageUrl(msgspec.Struct):
    url: str


class _File(msgspec.Struct):
    file_data: str | None = None
    file_id: str | None = None
    filename: str | None = None


class _Part(msgspec.Struct):
    type: str
    text: str = ""
    image_url: _ImageUrl | str | None = None
    file: _File | None = None

    def to_file(self, param: str) -> ClientFile:
        if self.type == "image_url" and (image := self.image_url):
            return ClientFile(image if isinstance(image, str) else image.url)
        if self.type == "file" and (file := self.file):
            return ClientFile(file.file_data or file.file_id or "", name=file.filename or "")
        raise InvalidField(
            f"{param}.content", f"a part must be text, image_url or file, not {self.type[:100]}"
        )


class _FunctionCall(msgspec.Struct):
    name: str
    arguments: str = ""


class _Call(msgspec.Struct):
    id: str
    function: _FunctionCall

    def to_tool_call(self) -> ToolCall:
        name, text = self.function.name, self.function.arguments
        try:
            return ToolCall(self.id, name, msgspec.json.decode(text or "{}", type=dict[str, Any]))
        except (msgspec.DecodeError, RecursionError):
            return ToolCall(self.id, name, bad_arguments=text)


class _Tool(msgspec.Struct):
    type: Literal["function"]
    function: Json


@attrs.frozen
class RequestMessage:
    """A `message`, and its `files`, which are not stored yet."""

    message: Message
    files: list[ClientFile] = attrs.Factory(list)


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: Any = None

    def convert(self, param: str, tool_names: dict[str | None, str]) -> RequestMessage:
        """Return the message, and add the names of its calls to `tool_names`, by call id."""
        if self.role == "function" or self.function_call:
            raise InvalidField(param, "function calls are deprecated: use tool_calls")
        parts = self.content
        if not isinstance(parts, list):
            parts = [_Part("text", parts or "")]
        text = "\n".join([part.text for part in parts if part.type == "text"])
        files = [part.to_file(param) for part in parts if part.type != "text"]
        if files and self.role != "user":
            raise InvalidField(f"{param}.content", "only a user message may have an image or file")
        if self.role == "assistant":
            calls = tuple(call.to_tool_call() for call in self.tool_calls or ())
            tool_names.update((call.id, call.name) for call in calls)
            return RequestMessage(Message("assistant", text, tool_calls=calls))
        if self.role == "tool":
            if (name := tool_names.get(self.tool_call_id)) is None:
                raise InvalidField(param, "tool_call_id names no earlier tool call")
            return RequestMessage(Message("tool", text, tool_call_id=self.tool_call_id, name=name))
        if text and self.role != "user":
            return RequestMessage(Message("user", _INSTRUCTIONS_PREFIX + text, name="instructions"))
        return RequestMessage(Message("user", text), files)


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


@attrs.frozen
class CompletionRequest:
    """A validated request: the `latest` message, the `history` before it, and its options.

    `latest` is empty if `history` ends in tool results.
    """

    latest: RequestMessage
    history: list[RequestMessage]
    tools: list[Json]
    sampling: Json
    stream: bool
    include_usage: bool


def parse_request(body: Json, supported_fields: Collection[str]) -> CompletionRequest:
    """Validate the JSON `body`, given the agent's `supported_fields` for sampling.

    Raises `InvalidField` for a field that is malformed, or would change the result but is
    unsupported.
    """
    stream = _parse_field(body, "stream", bool | None)
    options = _parse_field(body, "stream_options", _StreamOptions | None)
    client_messages = _parse_field(body, "messages", list[_Message])
    tools = [tool.function for tool in _parse_field(body, "tools", list[_Tool] | None) or ()]
    sampling = {}
    for name, value in body.items():
        if (
            name in ("stream", "stream_options", "messages", "tools", *_IGNORED_FIELDS)
            or value in _EMPTY_VALUES
            or (name == "response_format" and value == {"type": "text"})
        ):
            continue
        sampling_name = "max_tokens" if name == "max_completion_tokens" else name
        if name in _SAMPLING_TYPES and sampling_name in supported_fields:
            sampling[sampling_name] = _parse_field(body, name, _SAMPLING_TYPES[name])
        elif value not in _DEFAULT_VALUES.get(name, ()):
            raise InvalidField(name, "this agent does not support the field; omit it")
    if isinstance(sampling.get("stop"), str):
        sampling["stop"] = [sampling["stop"]]

    tool_names: dict[str | None, str] = {}
    messages = [
        message.convert(f"messages[{index}]", tool_names)
        for index, message in enumerate(client_messages)
    ]
    # Some front ends put a system message after the user's, or after tool results.
    roles = [message.role for message in client_messages]
    trailing_messages: list[RequestMessage] = []
    while roles and roles[-1] in ("system", "developer"):
        roles.pop()
        trailing_messages.insert(0, messages.pop())
    if roles[-1:] == ["tool"]:
        latest, messages = RequestMessage(Message("user", "")), trailing_messages + messages
    elif roles[-1:] == ["user"] and not _is_empty(messages[-1]):
        latest, messages = messages[-1], messages[:-1] + trailing_messages
    else:
        raise InvalidField(
            "messages", "the last message must be a tool's, or the user's with text or a file"
        )
    return CompletionRequest(
        latest,
        [message for message in messages if not _is_empty(message)],
        [] if body.get("tool_choice") == "none" else tools,
        sampling,
        bool(stream),
        bool(options and options.include_usage),
    )


def _is_empty(item: RequestMessage) -> bool:
    message = item.message
    return not (message.content or message.tool_calls or item.files or message.role == "tool")


def _parse_field(body: Json, name: str, field_type: Any) -> Any:
    try:
        return msgspec.convert(body.get(name), field_type)
    except msgspec.ValidationError as error:
        raise InvalidField(name, str(error)) from None
