"""The request encoder for OpenAI's Responses API."""

from typing import Any

from trioflux.core.encoding import encode_json
from trioflux.core.messages import Message, ToolCall
from trioflux.models.decoding import sanitize_name
from trioflux.models.prompt import Attachment, Document, Image, Prompt, ToolSpec
from trioflux.models.wire.content import encode_file_fields, get_user_parts, is_blank
from trioflux.models.wire.schemas import normalize_schema

Json = dict[str, Any]


def encode_input(prompt: Prompt, model: str, *, include_reasoning: bool = True) -> list[Json]:
    """Return the request's `input` for `prompt`, with the items that `model` stored.

    Without `include_reasoning`, only messages, calls and their results are sent.
    """
    items: list[Json] = []
    for message in prompt.messages:
        if message.role == "user":
            parts = get_user_parts(message, prompt)
            content = parts if isinstance(parts, str) else [*map(_encode_part, parts)]
            items.append({"role": "user", "content": content})
        elif message.role == "tool":
            result = {"call_id": sanitize_name(message.tool_call_id or "")}
            items.append({"type": "function_call_output", **result, "output": message.content})
        else:
            items += _encode_assistant_message(message, model, include_reasoning)
    return items


def encode_tool(tool: ToolSpec) -> Json:
    """Return `tool` as an entry of the request's `tools`."""
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": normalize_schema(tool.parameters),
        "strict": False,  # the default would make every optional parameter required
    }


def _encode_part(part: Attachment) -> Json:
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.url, "detail": "auto"}
    if isinstance(part, Document):
        return {"type": "input_file", **encode_file_fields(part)}
    return {"type": "input_text", "text": part}


def _encode_call(call: ToolCall) -> Json:
    return {
        "type": "function_call",
        "call_id": sanitize_name(call.id),
        "name": sanitize_name(call.name),
        "arguments": encode_json(call.arguments).decode(),
    }


def _encode_text(text: str, item: Json) -> list[Json]:
    if is_blank(text):
        return []
    encoded: Json = {"role": "assistant", "content": text}
    if "phase" in item:
        encoded["phase"] = item["phase"]
    if "id" in item:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        encoded |= {"type": "message", "id": item["id"], "status": "completed", "content": content}
    return [encoded]


def _encode_assistant_message(message: Message, model: str, include_reasoning: bool) -> list[Json]:
    calls = map(_encode_call, message.tool_calls)
    state = message.provider_state or {}
    stored_items: list[Json] = state.get("items", []) if state.get("model") == model else []
    stored_text = "".join(item["text"] for item in stored_items if item["type"] == "message")
    if not stored_items or not message.content.endswith(stored_text):
        return [*_encode_text(message.content, {}), *calls]
    if not (include_reasoning and any(item["type"] == "reasoning" for item in stored_items)):
        # The API rejects an item's id unless the reasoning that preceded the item is sent too.
        stored_items = [
            {name: value for name, value in item.items() if name != "id"}
            for item in stored_items
            if item["type"] in ("message", "function_call")
        ]
    # The items of a continued reply cover only the end of its text.
    items = _encode_text(message.content.removesuffix(stored_text), {})
    for item in stored_items:
        if item["type"] == "message":
            items += _encode_text(item["text"], item)
        elif item["type"] != "function_call":
            items.append(item)
        elif call := next(calls, None):  # only the calls in `message.tool_calls` have results
            items.append(item | call)
    items += calls
    while items and items[-1].get("type") == "reasoning":  # it must precede another item
        items.pop()
    return items
