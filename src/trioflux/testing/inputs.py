"""The inputs of `run_agent`: what a simulated user does."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

import attrs

from trioflux.core.interrupts import ClientTool
from trioflux.testing.crashes import Crash


@attrs.frozen
class Upload:
    """A file for `Send`, with its `name`, its `content` and its `media_type`."""

    name: str
    content: bytes
    media_type: str = "text/plain"


@attrs.frozen
class Steer:
    """A steering message with the text `content`, sent `after` seconds into the turn."""

    content: str
    after: float = attrs.field(kw_only=True)


@attrs.frozen(kw_only=True)
class TurnInput:
    """The keyword arguments that every input takes.

    Args:
        stop_after: The seconds on the mock clock after which the turn is stopped.
        crashes: The points at which the runtime is killed, in order.
        steering: Messages to send while the turn runs.
        context: JSON for `turn.context`.
        client_tools: The tools that the simulated client runs.
    """

    stop_after: float = inf
    crashes: Sequence[Crash] = ()
    steering: Sequence[Steer] = ()
    context: Any = None
    client_tools: Sequence[ClientTool | Mapping[str, Any]] = ()


@attrs.frozen
class Send(TurnInput):
    """An input for `run_agent` that sends a user message.

    Args:
        content: The text of the message.
        attachment_ids: The ids of its attachments.
        files: Files to upload and attach.
    """

    content: str
    attachment_ids: Sequence[str] = ()
    files: Sequence[Upload] = attrs.field(default=(), kw_only=True)


@attrs.frozen
class Approve(TurnInput):
    """An input for `run_agent` that approves the pending tool call.

    Args:
        modified_args: Arguments that replace the model's.
    """

    modified_args: dict[str, Any] | None = None


@attrs.frozen
class Reject(TurnInput):
    """An input for `run_agent` that rejects the pending tool call.

    Args:
        reason: The reason, which the model is told.
    """

    reason: str | None = None


@attrs.frozen
class Answer(TurnInput):
    """An input for `run_agent` that answers the pending client tool, such as `ask_user`.

    Args:
        result: The tool's JSON result.
        error: The text of the tool's error, instead of a result.
    """

    result: Any = None
    error: str | None = attrs.field(default=None, kw_only=True)
