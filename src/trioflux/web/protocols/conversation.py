"""Maps a chat whose client chooses its id and resends its whole history to a session.

The client's history selects the branch of the stored history that the model is given.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import attrs
from quart import Response
from quart_trio.wrappers import TrioResponse

from trioflux.core.encoding import encode_json
from trioflux.core.errors import Conflict, Gone, InvalidRequest, NotFound
from trioflux.core.files import FileInfo
from trioflux.core.frames import INTERRUPT
from trioflux.core.messages import Message
from trioflux.core.requests import is_valid_id
from trioflux.runtime.views import TurnInfo
from trioflux.session.reader import Reader
from trioflux.web.http.request_context import get_request_context
from trioflux.web.http.requests import get_current_request
from trioflux.web.http.responses import build_sse_response
from trioflux.web.protocols.client_files import convert_to_history
from trioflux.web.protocols.client_history import ClientMessage
from trioflux.web.protocols.interrupts import Answer
from trioflux.web.protocols.translator import Json, Translator
from trioflux.web.protocols.turn_options import Identity, TurnOptions

# A turn's reader, or its stored history once its frames have expired.
TurnSource = Reader | TurnInfo


def derive_id(*parts: str | None) -> str:
    """Return a session or turn id that depends only on `parts`."""
    return hashlib.sha256(encode_json(parts)).hexdigest()[:32]


@attrs.frozen
class StoredUserMessage:
    """A stored user message. Only its content's digest is kept, as a history may be large."""

    id: str
    turn_id: str | None
    _digest: bytes

    def has_content(self, message: Message) -> bool:
        """Return whether it has the text and the attachments of `message`."""
        return self._digest == _compute_digest(message)


def _compute_digest(message: Message) -> bytes:
    return hashlib.sha256(encode_json([message.content, message.attachment_ids])).digest()


def _starts_turn(message: Message) -> bool:
    return message.role == "user" and message.event_id is None  # a steering message has a frame


def get_identity() -> Identity:
    """Return the claims and the token of the current request."""
    context = get_request_context()
    return Identity(claims=context.claims, access_token=context.access_token)


def get_files_url() -> str:
    """Return the absolute URL of `/files`, for a page that may be on another origin."""
    request = get_current_request()
    return f"{request.scheme}://{request.host}{request.root_path}/files"


def is_stopped_before_start(turn: TurnInfo) -> bool:
    """Return whether `turn` consists only of the terminal frame of a stop."""
    is_stopped = turn.ending is not None and turn.ending.payload.get("reason") == "stopped"
    return is_stopped and not turn.messages and turn.first_event_id == turn.last_event_id


class Conversation:
    """The current user's chat `chat_id` in `protocol`. `open` creates an instance."""

    def __init__(self, protocol: str, chat_id: str) -> None:
        self._context = context = get_request_context()
        self._chat = protocol, chat_id
        self.session = context.runtime.session(
            derive_id(context.user, protocol, chat_id), user=context.user, chat=self._chat
        )
        self.exists = False
        self._user_messages: list[StoredUserMessage] = []
        # Also of steering messages and of superseded ones.
        self._all_user_message_ids: set[str] = set()

    @classmethod
    async def open(cls, protocol: str, chat_id: str) -> Self:
        """Load the chat `chat_id`, or else the user's session with that id. Neither has to exist.

        Raises `InvalidRequest` if `chat_id` is empty or too long.
        """
        if not chat_id:
            raise InvalidRequest("the chat's or thread's id is empty")
        chat = cls(protocol, chat_id)
        candidates = [chat.session]
        candidates += [chat._context.session(chat_id)] if is_valid_id(chat_id) else []
        for session in candidates:
            with suppress(NotFound):
                async for page in await session.get_message_pages(superseded=True):
                    chat._add_messages(page)
                chat.session, chat.exists = session, True
                break
        return chat

    def _add_messages(self, messages: list[Message]) -> None:
        self._all_user_message_ids.update(each.id for each in messages if each.role == "user")
        self._user_messages += [
            StoredUserMessage(message.id, message.turn_id, _compute_digest(message))
            for message in messages
            if _starts_turn(message) and not message.superseded
        ]

    async def read_history(self) -> tuple[list[Message], dict[str, FileInfo]]:
        """Return the history, and by id those of its attachments that are stored files."""
        messages, files, context = await self.session.messages(), {}, self._context
        for id in {id for message in messages for id in message.attachment_ids}:
            with suppress(NotFound):
                files[id] = await context.runtime.files.get_info(id, user=context.user)
        return messages, files

    @property
    def last_user_message(self) -> StoredUserMessage | None:
        """The most recent stored user message, if there is one."""
        return self._user_messages[-1] if self._user_messages else None

    def find_user_message(self, message_id: str) -> StoredUserMessage | None:
        """Return the most recent stored user message with the id `message_id`, or None."""
        return next(
            (message for message in reversed(self._user_messages) if message.id == message_id), None
        )

    async def get_last_response_turns(self) -> list[TurnInfo]:
        """Return the turn of the last user message, and the turns that decisions started since."""
        user_message = self.last_user_message
        if user_message is None or user_message.turn_id is None:
            return []
        turns = [await self.session.turn(user_message.turn_id)]
        previous_turn = turns[0]
        while turns[-1].ending and turns[-1].ending.type == INTERRUPT:
            turn = await self.session.turn(after=previous_turn.last_event_id)
            if turn.id == previous_turn.id or any(map(_starts_turn, turn.messages)):
                break
            previous_turn = turn
            if turn.ending is None or turn.messages:  # otherwise it never started
                turns.append(turn)
        return turns

    async def send_message(
        self,
        message: Message,
        client_history: Sequence[ClientMessage] | None,
        turn_id: str | None,
        options: TurnOptions,
    ) -> Reader:
        """Start a turn, replacing a running one, and return its reader.

        Args:
            message: The message to answer. If it is in the history, the session is rewound to it.
            client_history: The client's earlier messages, or None to continue the stored history.
            turn_id: The new turn's id, or None for a random one.
            options: The client's options for the turn.

        Raises:
            TriofluxError: `Session.stream` refuses the message.
        """
        rewind_to = message.id if self.find_user_message(message.id) else None
        continue_from, history = None, []
        if client_history is not None and not rewind_to:
            continue_from = self._find_last_shared_id(client_history)
            if not continue_from:
                history = await self._import_history(client_history)
            elif self.last_user_message and self.last_user_message.id == continue_from:
                continue_from = None  # the usual case, which needs no search for the branch
        reader_context = self.session.stream(
            message.content,
            message.attachment_ids,
            turn_id=turn_id,
            if_busy="replace",
            message_id=message.id or None,
            rewind_to=rewind_to,
            continue_from=continue_from,
            history=history,
            create=not self.exists,
            **options,
            **get_identity(),
        )
        return await self._context.open_reader(reader_context)

    def _find_last_shared_id(self, client_history: Sequence[ClientMessage]) -> str:
        ids = (message.id for message in reversed(client_history) if message.role == "user")
        return next((id for id in ids if id in self._all_user_message_ids), "")

    async def _import_history(self, client_history: Sequence[ClientMessage]) -> list[Message]:
        messages = list(client_history)
        if self.exists and not self._user_messages and (await self.session.info()).turn_id:
            # No turn has started, so the unanswered messages are those that were stopped.
            while messages and messages[-1].role == "user":
                messages.pop()
        return await convert_to_history(messages)

    async def send_answer(
        self,
        turns: list[TurnInfo],
        interrupt_id: str,
        answer: Answer,
        turn_id: str | None,
        options: TurnOptions,
    ) -> TurnSource:
        """Answer an interrupt, and return the next turn. Repeating an answer runs nothing.

        Args:
            turns: The result of `get_last_response_turns`.
            interrupt_id: The interrupt that one of `turns` ended with.
            answer: A decision, or a client tool's result.
            turn_id: The new turn's id, or None for `interrupt_id`.
            options: The client's options for the turn.

        Raises:
            Conflict: The interrupt is not pending, or it has another answer.
            InvalidRequest: The tool refuses the modified arguments.
        """
        later_turns = turns[len(get_turns_until_interrupt(interrupt_id, turns)) :]
        reader_context = self.session.resume(
            interrupt_id,
            turn_id=later_turns[0].id if later_turns else turn_id,
            **answer,
            **options,
            **get_identity(),
        )
        try:
            return await self._context.open_reader(reader_context)
        except Gone:
            return await self.session.turn(
                later_turns[0].id if later_turns else turn_id or interrupt_id
            )

    async def attach_turn(self, turn: TurnInfo) -> TurnSource:
        """Return a reader of `turn` from its start, or its history if its frames have expired."""
        try:
            return await self._context.open_reader(
                self.session.attach(int(turn.first_event_id) - 1)
            )
        except Gone:
            return await self.session.turn(turn.id)

    async def stop(self, turn_id: str | None) -> bool:
        """Stop the turn `turn_id`, or with None every turn, and return whether one was stopped.

        A stop with a `turn_id` also applies if it arrives before the chat's first message.
        """
        if turn_id is not None:
            with suppress(NotFound):
                return await self.session.stop(turn_id)
            await self._ensure_session()
        with suppress(NotFound):
            return await self.session.stop(turn_id)
        return False

    def build_response(
        self, source: TurnSource | None, translator: Translator, preamble: bytes, **headers: str
    ) -> Response:
        """Return an SSE response: `preamble`, then `source` as `translator` encodes it."""
        self._context.release_body()  # the client's copy of the history is not kept
        headers["Trioflux-Session-Id"] = self.session.id
        if isinstance(source, Reader):
            return build_sse_response(
                source, translator.translate, preamble=preamble, headers=headers
            )
        if source:
            preamble += translator.encode_history(source.messages, source.ending)
        return build_buffered_sse_response(preamble, headers)

    async def _ensure_session(self) -> None:
        if not self.exists:
            with suppress(Conflict):  # a concurrent request created it
                await self._context.runtime.create_session(
                    user=self._context.user, id=self.session.id, chat=self._chat
                )


def list_interrupts(turns: list[TurnInfo]) -> list[Json]:
    """Return the payloads of the interrupts that `turns` ended with."""
    return [turn.ending.payload for turn in turns if turn.ending and turn.ending.type == INTERRUPT]


def get_turns_until_interrupt(interrupt_id: str, turns: list[TurnInfo]) -> list[TurnInfo]:
    """Return `turns` up to the one that ended with `interrupt_id`, or raise `Conflict`."""
    for index, turn in enumerate(turns):
        if turn.ending and turn.ending.payload.get("interrupt_id") == interrupt_id:
            return turns[: index + 1]
    raise Conflict("the chat is not waiting on this interrupt")


def build_buffered_sse_response(events: bytes, headers: dict[str, str] | None = None) -> Response:
    """Return an SSE response whose whole body is `events`, with the additional `headers`."""
    all_headers = {"Cache-Control": "no-cache, no-transform", **(headers or {})}
    return TrioResponse(events, 200, all_headers, content_type="text/event-stream; charset=utf-8")
