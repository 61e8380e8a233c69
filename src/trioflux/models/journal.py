"""Storing a model call in a resumable turn, and restoring it in a later attempt."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from trioflux.core.encoding import replace_surrogates
from trioflux.core.messages import Message, ToolCall
from trioflux.models.output import Output
from trioflux.models.prompt import Delta, Reply
from trioflux.session.steps.recorder import Step


def hash_prompt(messages: Sequence[Message], *options: str | None) -> str:
    """Return a key that identifies a call among concurrent calls, and is equal in each attempt."""
    parts = [(message.role, message.content, message.attachment_ids) for message in messages]
    return sha256(repr((parts, options)).encode()).hexdigest()[:16]


def encode_reply(reply: Reply) -> list[Any]:
    """Return `reply` as JSON, without its `output`."""
    calls = [[call.id, call.name, call.arguments, call.bad_arguments] for call in reply.calls]
    return [replace_surrogates(reply.text), calls, reply.finish, reply.provider_state]


def decode_reply(encoded: list[Any]) -> Reply:
    """Return the reply that `encode_reply` encoded."""
    text, calls, finish, provider_state = encoded
    return Reply(text, tuple(ToolCall(*fields) for fields in calls), finish, provider_state)


async def restore_output(step: Step, output: Output, *, has_callbacks: bool) -> list[Delta]:
    """Return the deltas that earlier attempts delivered to `output`.

    Callbacks may transform deltas, so with `has_callbacks` they receive the stored deltas again,
    and `output` is changed to store new ones.
    """
    if not step.is_recorded:
        return []
    if not has_callbacks:
        return [
            delta for delta in zip((False, True), step.take_sent_text(), strict=True) if delta[1]
        ]
    emit, emit_source = output.emit, output.emit_source
    sent_deltas: list[Delta] = []
    sent_urls: set[str] = set()
    for progress in step.progress:
        if isinstance(progress, dict):
            sent_urls.add(progress["url"])
            await emit_source(progress["url"], progress["title"])
        else:
            deltas = [(is_reasoning, text) for is_reasoning, text in progress]
            sent_deltas += deltas
            await emit(deltas)

    async def record_deltas(deltas: list[Delta]) -> None:
        await step.record_progress([[delta[0], replace_surrogates(delta[1])] for delta in deltas])
        await emit(deltas)

    async def record_source(url: str, title: str | None) -> None:
        if url not in sent_urls:
            await step.record_progress({"url": url, "title": title})
            await emit_source(url, title)

    output.emit, output.emit_source = record_deltas, record_source
    return sent_deltas
