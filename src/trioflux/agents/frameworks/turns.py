"""What every framework adapter needs from a turn."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trioflux.core.errors import NotFound, TurnError, UpstreamError
from trioflux.core.files import File, is_file_id
from trioflux.core.messages import Message, ToolCall
from trioflux.session.turn import Turn


async def read_attachments(turn: Turn, message: Message) -> list[File]:
    """Return the uploaded files of `message`, without those of earlier turns that are gone.

    Raises `TurnError` if an attachment of this turn is not an uploaded file.
    """
    files = []
    for file_id in message.attachment_ids:
        with suppress(NotFound):
            if is_file_id(file_id):
                files.append(await turn.read_file(file_id))
                continue
        if file_id in turn.attachment_ids:
            raise TurnError(f"the attachment {file_id!r} is not an uploaded file")
    return files


def find_open_call(turn: Turn, call_id: str | None) -> ToolCall | None:
    """Return the call with `call_id` if it has no result yet."""
    return next((call for call in turn.open_calls if call.id == call_id), None)


def has_steering_message(turn: Turn) -> bool:
    """Return whether a user's message joined the turn after the latest tool result."""
    return turn.messages[-1].role == "user"


def record_finish_reason(turn: Turn, finish_reason: str | None) -> None:
    """Set the turn's `done` reason from the latest model reply's `finish_reason`.

    Raises `UpstreamError` if the provider has refused to finish the reply.
    """
    reason = (finish_reason or "").lower()
    if reason in ("content_filter", "refusal", "safety"):
        raise UpstreamError(f"the model's reply ended with the finish reason {reason}")
    turn.done_fields["reason"] = "length" if reason in ("length", "max_tokens") else "complete"


@contextmanager
def mark_open_calls_on_error(turn: Turn) -> Iterator[None]:
    """Record the open calls as started if the block fails or is cancelled.

    A framework starts its tools itself, so their outcome is then unknown.
    """
    try:
        yield
    except BaseException:
        for call in turn.open_calls:
            with suppress(ValueError):  # it is deferred, so it has not started
                turn.begin_call(call)
        raise
