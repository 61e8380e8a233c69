"""Converts a session's history to AG-UI messages, with the ids that their events had."""

from collections import Counter
from collections.abc import Mapping, Sequence

from trioflux.core.encoding import encode_json
from trioflux.core.files import FileInfo
from trioflux.core.messages import Message
from trioflux.web.protocols.ag_ui.codec import build_activity
from trioflux.web.protocols.translator import Json


def build_messages(
    messages: Sequence[Message], files: Mapping[str, FileInfo], files_url: str
) -> list[Json]:
    """Return `messages` for a snapshot. `files` has their attachments, served at `files_url`."""
    fields_by_id: dict[str, Json] = {}
    counts = Counter[tuple[str | None, str]]()

    def generate_id(message: Message, kind: str) -> str:
        if message.turn_id is None:  # the client's own message
            return message.id
        counts[message.turn_id, kind] += 1
        return f"{message.turn_id}-{kind}-{counts[message.turn_id, kind]}"

    for message in messages:
        if message.role == "user":
            content = _build_user_content(message, files, files_url)
            fields_by_id[message.id] = {"role": "user", "content": content}
        elif message.role == "tool":
            fields_by_id[generate_id(message, "result")] = {
                "role": "tool",
                "toolCallId": message.tool_call_id,
                "content": message.content,
                **({"metadata": {"is_error": True}} if message.is_error else {}),
            }
        if message.role != "assistant":
            continue
        if message.reasoning and message.turn_id:
            reasoning = {"role": "reasoning", "content": message.reasoning}
            fields_by_id[generate_id(message, "reasoning")] = reasoning
        if message.content or message.tool_calls:
            fields_by_id[generate_id(message, "answer")] = _build_answer(message)
        sources = [{"name": "source", "value": source} for source in message.sources]
        for data in [*message.data, *sources]:
            id, fields = build_activity(data)
            fields_by_id[id or generate_id(message, "activity")] = {"role": "activity", **fields}
    return [{"id": id, **fields} for id, fields in fields_by_id.items()]


def _build_answer(message: Message) -> Json:
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": encode_json(call.arguments).decode()},
        }
        for call in message.tool_calls
    ]
    fields = {"role": "assistant", "content": message.content, "toolCalls": calls}
    return {name: value for name, value in fields.items() if value}


def _build_user_content(
    message: Message, files: Mapping[str, FileInfo], files_url: str
) -> str | list[Json]:
    parts: list[Json] = [
        {
            "type": "image" if file.media_type.startswith("image/") else "document",
            "source": {"type": "url", "value": f"{files_url}/{id}", "mimeType": file.media_type},
            "metadata": {"filename": file.name},
        }
        for id in message.attachment_ids
        if (file := files.get(id))
    ]
    return [{"type": "text", "text": message.content}, *parts] if parts else message.content
