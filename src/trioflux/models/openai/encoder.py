"""The request encoder for OpenAI's chat completions and its variants."""

from typing import Any

from trioflux.core.encoding import encode_json
from trioflux.core.messages import Message
from trioflux.models.decoding import sanitize_name
from trioflux.models.prompt import Attachment, Document, Image, Prompt, ToolSpec
from trioflux.models.wire.content import encode_file_fields, get_user_parts, is_blank
from trioflux.models.wire.schemas import normalize_schema

Json = dict[str, Any]

# The parts of the provider state that are sent back as fields of the assistant message.
SIGNED_FIELDS = ("reasoning_details", "thinking_blocks", "reasoning_opaque", "extra_content")
_NO_ANSWER = "(No answer was given.)"


def encode_messages(prompt: Prompt, model: str, *, always_reasoning: bool) -> list[Json]:
    """Return the request's `messages` for `prompt`, with the provider state that `model` stored.

    If `prompt` has tools, DeepSeek requires `reasoning_content` in every assistant message. Other
    servers reject the field, so it needs `always_reasoning`, or a reply of `model` that had it.
    """
    encoded: list[Json] = [{"role": "system", "content": prompt.system}] if prompt.system else []
    echo_reasoning = bool(prompt.tools) and (
        always_reasoning
        or any("reasoning_content" in _get_state(message, model) for message in prompt.messages)
    )
    previous_role = "assistant"
    for message in prompt.messages:
        role = message.role
        entry: Json = {"role": role, "content": message.content}
        if role == "user":
            if previous_role != "assistant":  # many chat templates require alternating roles
                placeholder = {"role": "assistant", "content": _NO_ANSWER}
                encoded.append(
                    placeholder | {"reasoning_content": ""} if echo_reasoning else placeholder
                )
            if message.attachment_ids:
                parts = get_user_parts(message, prompt)
                entry["content"] = parts if isinstance(parts, str) else [*map(_encode_part, parts)]
        elif role == "tool":
            entry["tool_call_id"] = message.tool_call_id
        else:
            if is_blank(message.content):
                if not message.tool_calls:
                    continue
                entry["content"] = None
            state = _get_state(message, model)
            if message.tool_calls:
                entry["tool_calls"] = _encode_calls(message, state.get("call_extras", ()))
            if echo_reasoning or (
                message.tool_calls and (always_reasoning or "reasoning_content" in state)
            ):
                entry["reasoning_content"] = message.reasoning
            if state:
                entry |= {name: state[name] for name in SIGNED_FIELDS if name in state}
                if "reasoning_opaque" in state:  # Copilot's signature covers the text
                    entry["reasoning_text"] = message.reasoning
        encoded.append(entry)
        previous_role = role
    return encoded


def encode_tool(tool: ToolSpec) -> Json:
    """Return `tool` as an entry of the request's `tools`."""
    parameters = normalize_schema(tool.parameters)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _get_state(message: Message, model: str) -> Json:
    state = message.provider_state
    return state if state and state.get("model") == model else {}


def _encode_calls(message: Message, extras: list[Json | None]) -> list[Json]:
    calls: list[Json] = []
    for call in message.tool_calls:
        # Invalid arguments are sent as {}, because many servers parse them. The result quotes them.
        arguments = encode_json(call.arguments).decode()
        function = {"name": sanitize_name(call.name), "arguments": arguments}
        calls.append({"id": call.id, "type": "function", "function": function})
    for entry, extra in zip(calls, extras, strict=False):
        if extra:
            entry["extra_content"] = extra
    return calls


def _encode_part(part: Attachment) -> Json:
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url}}
    if isinstance(part, Document):
        return {"type": "file", "file": encode_file_fields(part)}
    return {"type": "text", "text": part}
