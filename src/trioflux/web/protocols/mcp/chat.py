"""One call of the tool `chat`: reads its turns into an answer, and reports progress."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from math import inf
from typing import Any

import trio

from trioflux.core.errors import Conflict, NotFound, TriofluxError
from trioflux.core.frames import INTERRUPT
from trioflux.core.requests import validate_id
from trioflux.runtime.session import Session
from trioflux.session.reader import Reader
from trioflux.web.protocols.mcp.asgi_bridge import AsgiResponseBridge
from trioflux.web.protocols.mcp.codec import (
    AnswerBuffer,
    ChatArguments,
    TurnReference,
    parse_answer,
)
from trioflux.web.protocols.translator import Json
from trioflux.web.protocols.turn_options import Identity

ProgressCallback = Callable[[float, None, str], Awaitable[None]]

_PROGRESS_SECONDS = 0.1
# Unreported text of this length is reported without waiting for the interval.
_PROGRESS_CHARACTERS = 16 * 1024
_CLEANUP_TIMEOUT_SECONDS = 5


class ChatCall:
    """A call that responds through `bridge`, and passes new text to `report_progress` if given."""

    session: Session

    def __init__(
        self, bridge: AsgiResponseBridge, report_progress: ProgressCallback | None
    ) -> None:
        self.bridge = bridge
        self.answer = AnswerBuffer()
        self.interrupt: Json | None = None
        """The payload of the interrupt that the latest turn ended with."""
        self.current_turn: TurnReference | None = None
        """The turn that is running, or that the pending decision will start."""
        self._report_progress = report_progress

    async def send_message(self, arguments: ChatArguments, turn_id: str) -> None:
        """Run the turn `turn_id` for `arguments`. Raises `TriofluxError` if it is refused."""
        context = self.bridge.context
        if arguments.session:
            session = self._select_session(arguments.session)
        else:
            session = self.session = await context.runtime.create_session(user=context.user)
        try:
            stream = session.stream(
                arguments.message, turn_id=turn_id, **_get_identity(self.bridge)
            )
            await self.read_turn(stream, turn_id)
        except TriofluxError:
            if session.created and not self.answer.last_frame:  # the new session has no turn
                await _run_shielded_cleanup(session.delete)
            raise

    async def send_response(self, reference: TurnReference, response: Any) -> None:
        """Answer the interrupt `reference` with a form's `response`, and run the next turn."""
        session, turn_id = self._select_session(reference.session_id), reference.turn_id
        self.answer = await AnswerBuffer.load_before_turn(
            turn_id, await session.get_message_pages()
        )
        await self.read_turn(await resume_session(self.bridge, reference, response), turn_id)

    async def reload_interrupt(self, reference: TurnReference) -> None:
        """Set `interrupt` for a retry with no decision. Raises `Conflict` if it is not pending."""
        self.interrupt = (await self._select_session(reference.session_id).info()).interrupt
        if not self.interrupt or self.interrupt["interrupt_id"] != reference.turn_id:
            raise Conflict("the session is not waiting on this interrupt")

    async def read_turn(
        self, reader_context: AbstractAsyncContextManager[Reader], turn_id: str
    ) -> None:
        """Read the turn `turn_id` from `reader_context`. Cancellation stops the turn."""
        self.current_turn = TurnReference(self.session.id, turn_id)
        try:
            async with reader_context as reader:
                reader.abort_response = self.bridge.context.abort_response
                await self.bridge.open_stream()
                await self._read_frames(reader)
        except trio.Cancelled:
            await _run_shielded_cleanup(lambda: self.session.stop(turn_id))
            raise
        last_frame = self.answer.last_frame
        self.interrupt = last_frame.payload if last_frame and last_frame.type == INTERRUPT else None
        if self.interrupt:
            self.current_turn = TurnReference(self.session.id, self.interrupt["interrupt_id"])

    def _select_session(self, session_id: str) -> Session:
        self.session = self.bridge.context.session(validate_id("session", session_id))
        return self.session

    async def _read_frames(self, reader: Reader) -> None:
        answer, report_progress, report_deadline = self.answer, self._report_progress, -inf
        while not reader.finished:
            with trio.CancelScope() as batch_scope:
                while not reader.finished and (chunk := await reader.read()):
                    answer.add_chunk(chunk)
                    if report_progress and (
                        unreported_length := answer.length - answer.reported_length
                    ):
                        if (
                            unreported_length >= _PROGRESS_CHARACTERS
                            or trio.current_time() >= report_deadline
                        ):
                            break
                        if batch_scope.deadline != report_deadline:
                            batch_scope.deadline = report_deadline
            if report_progress and answer.length > answer.reported_length:
                report_deadline = trio.current_time() + _PROGRESS_SECONDS
                for length, text in answer.take_progress(_PROGRESS_CHARACTERS):
                    await report_progress(length, None, text)
                    reader.active_at = trio.current_time()


async def resume_session(
    bridge: AsgiResponseBridge,
    reference: TurnReference,
    response: Any,
    detach_seconds: float | None = None,
) -> AbstractAsyncContextManager[Reader]:
    """Return `Session.resume` for the interrupt `reference`, answered by a form's `response`.

    Raises `Conflict` if the session never had that interrupt, or a new message has closed it.
    """
    session = bridge.context.session(validate_id("session", reference.session_id))
    answer = parse_answer(await _find_interrupt(session, reference.turn_id), response)
    return session.resume(
        reference.turn_id, detach_seconds=detach_seconds, **answer, **_get_identity(bridge)
    )


async def _find_interrupt(session: Session, interrupt_id: str) -> Json:
    interrupt = (await session.info()).interrupt
    if not interrupt or interrupt["interrupt_id"] != interrupt_id:
        with suppress(NotFound):  # a repeated response: the interrupt is the frame before its turn
            first_id = int((await session.turn(interrupt_id)).first_event_id)
            ending = (await session.turn(after=max(first_id - 2, 0))).ending
            interrupt = ending.payload if ending else None
    if not interrupt or interrupt.get("interrupt_id") != interrupt_id:
        raise Conflict("the session is not waiting on this interrupt")
    return interrupt


def _get_identity(bridge: AsgiResponseBridge) -> Identity:
    return Identity(claims=bridge.context.claims, access_token=bridge.context.access_token)


async def _run_shielded_cleanup(action: Callable[[], Awaitable[object]]) -> None:
    """Run `action` even in a cancelled request, ignoring a failed store or a deleted session."""
    with trio.move_on_after(_CLEANUP_TIMEOUT_SECONDS, shield=True), suppress(TriofluxError):
        await action()
