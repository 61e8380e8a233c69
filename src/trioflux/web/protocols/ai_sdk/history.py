"""Converts a session's history to the AI SDK's `UIMessage[]`."""

from collections.abc import Mapping, Sequence

from trioflux.core.files import FileInfo
from trioflux.core.history import build_result_payload
from trioflux.core.messages import Message
from trioflux.web.protocols.ai_sdk.codec import (
    build_data_part,
    build_source_part,
    derive_message_id,
)
from trioflux.web.protocols.interrupts import get_displayed_call, is_client_tool
from trioflux.web.protocols.translator import Json, format_result, sum_usage


def build_ui_messages(
    messages: Sequence[Message],
    interrupt: Json | None,
    files: Mapping[str, FileInfo],
    files_url: str,
) -> list[Json]:
    """Return `messages` as the client would hold them had it received them as streams.

    Args:
        messages: The session's history.
        interrupt: The payload of the pending interrupt, if there is one.
        files: The attachments that still exist, by id.
        files_url: The URL of `/files`.
    """
    groups: list[list[Message]] = []
    for message in messages:
        if message.role == "user" or not groups or groups[-1][0].role == "user":
            groups.append([])
        groups[-1].append(message)
    ui_messages, used_ids = [], set()
    for group in groups:
        first = group[0]
        if first.role == "user":
            parts = [
                {"type": "file", "mediaType": file.media_type, "url": f"{files_url}/{file.id}"}
                | ({"filename": file.name} if file.name else {})
                for id in first.attachment_ids
                if (file := files.get(id))
            ]
            parts += [{"type": "text", "text": first.content}] if first.content or not parts else []
            ui_messages.append({"id": first.id, "role": "user", "parts": parts})
        elif answer_parts := _build_answer_parts(group, interrupt if group is groups[-1] else None):
            id = derive_message_id(first.turn_id) if first.turn_id else first.id
            id = f"{id}-{len(ui_messages)}" if id in used_ids else id  # after a steering message
            used_ids.add(id)
            usage = sum_usage([message.usage.to_json() for message in group if message.usage])
            metadata: Json = {"metadata": {"usage": usage}} if usage else {}
            ui_messages.append({"id": id, "role": "assistant", "parts": answer_parts, **metadata})
    return ui_messages


def _build_answer_parts(messages: Sequence[Message], interrupt: Json | None) -> list[Json]:
    parts: list[Json] = []
    open_parts: dict[str | None, Json] = {}
    data_parts: dict[tuple[str, str], Json] = {}
    for message in messages:
        if message.role == "tool":
            if part := open_parts.pop(message.tool_call_id, None):
                part.update(_build_result_fields(message))
            continue
        if not open_parts and (message.content or message.reasoning or message.tool_calls):
            parts.append({"type": "step-start"})
        for part_type, text in (("reasoning", message.reasoning), ("text", message.content)):
            parts += [{"type": part_type, "text": text, "state": "done"}] if text else []
        for data in message.data:
            part = build_data_part(data)
            if "id" in part and (key := (part["type"], part["id"])) in data_parts:
                data_parts[key].update(part)
                continue
            if "id" in part:
                data_parts[key] = part
            parts.append(part)
        parts += map(build_source_part, message.sources)
        for call in message.tool_calls:
            open_parts[call.id] = _build_call_part(call.to_json())
            parts.append(open_parts[call.id])
    if interrupt is None:
        return parts
    asked_call = get_displayed_call(interrupt)
    if (asked_part := open_parts.pop(asked_call["id"], None)) is None:  # a sub-agent's call
        open_parts.pop(interrupt["subagent_call_ids"][0]).update(
            state="output-available", output="", preliminary=True
        )
        parts += [{"type": "step-start"}, asked_part := _build_call_part(asked_call)]
    if is_client_tool(interrupt):
        del asked_part["providerExecuted"]
    else:
        asked_part.update(state="approval-requested", approval={"id": interrupt["interrupt_id"]})
    # The client sends no answer while it displays another call that has no result.
    return [part for part in parts if all(part is not other for other in open_parts.values())]


def _build_call_part(call: Json) -> Json:
    return {
        "type": f"tool-{call['name']}",
        "toolCallId": call["id"],
        "state": "input-available",
        "input": call["arguments"],
        "providerExecuted": True,
    }


def _build_result_fields(message: Message) -> Json:
    output = build_result_payload(message)["result"]
    if message.status == "rejected":
        return {"state": "output-denied", "approval": {"id": message.id, "approved": False}}
    if message.is_error:
        return {"state": "output-error", "errorText": format_result(output)}
    return {"state": "output-available", "output": output}
