"""Routing a model's output to the turn or to callbacks."""

from collections.abc import Awaitable, Callable
from functools import partial

import attrs
import trio

from trioflux.core.errors import UpstreamError
from trioflux.core.messages import Usage
from trioflux.models.prompt import Delta
from trioflux.session.turn import Turn

TextCallback = Callable[[str], Awaitable[object]]


async def _discard_source(url: str, title: str | None) -> None:
    await trio.lowlevel.checkpoint_if_cancelled()


@attrs.define
class Output:
    """The destination of one model call's output.

    Attributes:
        emit: An async function that takes a list of `(is_reasoning, text)` deltas.
        usage: The call's token counts, which the model fills in.
        began: Set by the model before its first output. A retry then continues that output.
        emit_source: An async function that takes the URL and the title of a citation.
    """

    emit: Callable[[list[Delta]], Awaitable[None]]
    usage: Usage
    began: bool = False
    emit_source: Callable[[str, str | None], Awaitable[None]] = _discard_source


def create_output(
    turn: Turn, on_text: TextCallback | None, on_reasoning: TextCallback | None, *, quiet: bool
) -> Output:
    """Return an `Output` that sends deltas to `on_text` and `on_reasoning`.

    Deltas with no callback become frames of `turn`, or are discarded if `quiet` is true.
    """
    emit_source = _discard_source if quiet else turn.emit_source
    if not (on_text or on_reasoning or quiet):
        return Output(turn.emit_pieces, turn.meter(), emit_source=emit_source)
    on_text = on_text or (_DiscardingSink(turn) if quiet else turn.emit)
    on_reasoning = on_reasoning or (_DiscardingSink(turn) if quiet else turn.emit_reasoning)
    emit = partial(_dispatch_deltas, on_text, on_reasoning)
    return Output(emit, turn.meter(), emit_source=emit_source)


async def _dispatch_deltas(
    on_text: TextCallback, on_reasoning: TextCallback, deltas: list[Delta]
) -> None:
    for is_reasoning, text in deltas:
        await (on_reasoning if is_reasoning else on_text)(text)


class _DiscardingSink:
    """Discards deltas, but limits their total size, because the reply still buffers them."""

    def __init__(self, turn: Turn) -> None:
        self._remaining_bytes = turn.limits.max_turn_bytes

    async def __call__(self, text: str) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._remaining_bytes -= len(text)
        if self._remaining_bytes < 0:
            raise UpstreamError("the model's reply is larger than max_turn_bytes")
