"""The terminal frame for an agent that has returned or raised."""

import logging
import traceback
from contextlib import suppress

from trioflux.core.encoding import copy_json, replace_surrogates
from trioflux.core.errors import TurnError, UpstreamError
from trioflux.core.frames import DONE, ERROR, Ending
from trioflux.core.requests import generate_id
from trioflux.session.steps.turn_input import TurnResult
from trioflux.tasks.exceptions import flatten_exception_group

_ASYNCIO_ERROR_TEXTS = (
    "no running event loop",
    "no current event loop",
    "unrecognized yield message",
    "no attribute 'create_future'",
)

logger = logging.getLogger("trioflux")


def build_done_ending(result: TurnResult) -> Ending:
    """Raises `ValueError` if `done_fields` is not JSON."""
    fields = copy_json("done_fields", dict(result.done_fields)) if result.done_fields else {}
    return Ending(DONE, fields | {"reason": str(fields.get("reason", "complete"))})


def is_asyncio_error(error: BaseException) -> bool:
    """Return whether `error`, or a cause of it, shows that asyncio code ran on Trio."""
    text = "".join(traceback.format_exception(error, limit=0))
    return any(marker in text for marker in _ASYNCIO_ERROR_TEXTS)


def convert_exception(error: BaseException, session_id: str, turn_id: str) -> Ending:
    """The one place where an agent's exception becomes a frame. Its details go to the log."""
    first, *others = flatten_exception_group(error)
    error_id = generate_id()
    ids = f"session={session_id!r} turn={turn_id!r} error_id={error_id}"
    if isinstance(first, TurnError) and all(isinstance(other, TurnError) for other in others):
        texts = (replace_surrogates(str(text)) for text in (first.code, first.message))
        details = dict(first.details)
        if first.retry_after is not None:
            details["retry_after"] = first.retry_after
        if isinstance(first, UpstreamError):
            details["error_id"] = error_id
            logger.warning("the model failed: %s: %r", ids, first.message)
        with suppress(ValueError):  # details that are not JSON are logged below
            return Ending(ERROR, copy_json("details", details) | Ending.error(*texts).payload)
    hint = "; it seems to use asyncio, so wrap it in trioflux.asyncio_agent"
    logger.error("the agent failed: %s%s", ids, hint * is_asyncio_error(error), exc_info=error)
    ending = Ending.error("agent_error", "the agent failed; the server's log has the cause")
    return Ending(ERROR, ending.payload | {"error_id": error_id})
