"""The public handle to a session."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from typing import Any

import msgspec

from trioflux.core.control_changes import build_control_change
from trioflux.core.errors import InvalidRequest, NotFound, StoreError
from trioflux.core.frames import Frame
from trioflux.core.history import build_frames
from trioflux.core.interrupts import ClientTool
from trioflux.core.journal.state import get_visible_state
from trioflux.core.messages import DecisionType, Message
from trioflux.core.records import TEXT_SIZES_PREFIX, SessionRecord, TurnRecord
from trioflux.core.requests import (
    NO_RESULT,
    IfBusy,
    TurnRequest,
    require_size,
    validate_id,
    validate_json,
    validate_title,
)
from trioflux.runtime import replay
from trioflux.runtime.node import Node
from trioflux.runtime.replay import Cursor
from trioflux.runtime.scheduling import scheduler
from trioflux.runtime.scheduling.stopping import stop_turns
from trioflux.runtime.views import SessionInfo, SessionStatistics, TurnInfo, get_terminal_frame
from trioflux.session.broadcaster import FrameBroadcaster
from trioflux.session.reader import Reader
from trioflux.stores.coordinator import Notification


class Session:
    """A handle to the session `id`, as `user`. It owns no task.

    Every call raises `NotFound` unless that user owns the session, and `StoreError` if the store
    fails. Leaving the `async with` of a stream only detaches its reader; `stop` ends the turn.
    """

    def __init__(
        self, node: Node, id: str, user: str | None, chat: tuple[str, str] | None = None
    ) -> None:
        self.id = id
        self.user = user
        self.created: SessionInfo | None = None
        """The session as it was created, on a handle from `create_session`."""
        self._node = node
        self._chat = chat

    def stream(
        self,
        content: str,
        attachment_ids: Sequence[str] = (),
        *,
        turn_id: str | None = None,
        if_busy: IfBusy = "reject",
        detach_seconds: float | None = None,
        after: Cursor = None,
        message_id: str | None = None,
        rewind_to: str | None = None,
        history: Sequence[Message] = (),
        sampling: Mapping[str, Any] | None = None,
        continue_from: str | None = None,
        create: bool = False,
        context: Any = None,
        client_tools: Sequence[ClientTool | Mapping[str, Any]] = (),
        claims: Mapping[str, Any] | None = None,
        access_token: str | None = None,
    ) -> AbstractAsyncContextManager[Reader]:
        """Send a message, and return a context manager for a `Reader` of the turn that it starts.

        Args:
            content: The message. It may be empty only with attachments.
            attachment_ids: Ids that the agent resolves.
            turn_id: An id of your choice. Sending it again attaches to the same turn.
            if_busy: With a turn running: `reject` this one, `replace` that one, `queue`, or
                `steer` it. The reader of a steering message follows the running turn.
            detach_seconds: How long this turn runs with no reader, instead of the runtime's limit.
            after: The cursor to read from, when attaching to the same turn again.
            message_id: The message's id in the history.
            rewind_to: A user message, which leaves the history with all that follows it.
            history: Messages to put before this one if the session is still empty.
            sampling: JSON that reaches the agent as `turn.sampling`.
            continue_from: A user message, superseded or not. The history becomes the branch that
                ends with its answer. An empty string starts afresh, from `history`.
            create: Create the session, in the turn's first commit, if it does not exist.
            context: JSON that reaches the agent as `turn.context`.
            client_tools: Tools that the caller runs, each `{name, description, parameters}`.
            claims: The user's verified claims, for `turn.claims`. Stored until the turn ends.
            access_token: The caller's token, for `turn.access_token`. Never stored.

        Raises:
            InvalidRequest: An argument is invalid.
            Conflict: The session is busy, or `turn_id` was used with other content.
            Gone: `turn_id` names a turn whose frames have expired.
            TooLarge: The session or its owner is over a quota.
            RateLimited: The user is over a limit on turns.
            Unavailable: The runtime is draining or at `max_live_turns`.
        """
        request = TurnRequest.from_message(
            content,
            attachment_ids,
            turn_id=turn_id,
            if_busy=if_busy,
            message_id=message_id,
            rewind_to=rewind_to,
            continue_from=continue_from,
            history=history,
            sampling=sampling,
            may_be_empty=not self._node.keeps_sessions
            and bool(history)
            and history[-1].role == "tool",
        ).with_options(self._node.limits, detach_seconds, context, claims, client_tools)
        caller = scheduler.Caller(self.id, self.user, access_token, create, self._chat)
        return self._submit(caller, request, replay.parse_cursor(after))

    def resume(
        self,
        interrupt_id: str,
        decision: DecisionType | None = None,
        modified_args: dict[str, Any] | None = None,
        *,
        turn_id: str | None = None,
        detach_seconds: float | None = None,
        after: Cursor = None,
        reason: str | None = None,
        result: Any = NO_RESULT,
        error: str | None = None,
        context: Any = None,
        client_tools: Sequence[ClientTool | Mapping[str, Any]] = (),
        claims: Mapping[str, Any] | None = None,
        access_token: str | None = None,
    ) -> AbstractAsyncContextManager[Reader]:
        """Answer an interrupt, and return a context manager for a `Reader` of the next turn.

        Args:
            interrupt_id: The id in the `interrupt` frame.
            decision: `approve` or `reject`, for an approval.
            modified_args: Arguments to run an approved call with, instead of the model's.
            turn_id: The new turn's id. It defaults to `interrupt_id`, so a repeat runs nothing.
            detach_seconds: As in `stream`.
            after: As in `stream`.
            reason: Why the call is rejected. The model is told.
            result: The JSON result of a client tool, instead of a `decision`.
            error: Why a client tool failed, instead of a `result`.
            context: As in `stream`. It defaults to the interrupted turn's.
            client_tools: As in `stream`. It defaults to the interrupted turn's.
            claims: As in `stream`.
            access_token: As in `stream`.

        Raises:
            Conflict: The session is not waiting on this interrupt, or it has another decision.
            InvalidRequest: An argument is invalid, or the tool refuses `modified_args`.
        """
        limits = self._node.limits
        request = TurnRequest.from_decision(
            interrupt_id,
            decision,
            modified_args,
            turn_id=turn_id,
            reason=reason,
            result=result,
            error=error,
            limits=limits,
        ).with_options(limits, detach_seconds, context, claims, client_tools)
        caller = scheduler.Caller(self.id, self.user, access_token)
        return self._submit(caller, request, replay.parse_cursor(after))

    @asynccontextmanager
    async def attach(self, after: Cursor = None) -> AsyncIterator[Reader]:
        """Yield a `Reader` from the cursor `after` to the next terminal frame.

        With no cursor it reads the latest turn from its start. Raises `Gone` if those frames have
        expired, and `InvalidRequest` if the cursor was never issued.
        """
        node, cursor = self._node, replay.parse_cursor(after)
        record = await scheduler.load_session(node, self.id, self.user)
        turn = await replay.find_turn_after_cursor(node.store, record, cursor)
        broadcaster = None
        if turn is None or (turn.last_id is not None and (cursor or 0) >= turn.last_id):
            broadcaster = self._find_next_broadcaster(record)
        if broadcaster is None and turn:
            replay.require_replayable(record, turn, cursor, node.repository.get_time())
            broadcaster = scheduler.get_broadcaster(node, record, turn)
        if broadcaster is None:
            broadcaster = FrameBroadcaster(node.store, self.id, "")
            broadcaster.has_ended = True
        with self._open_reader(broadcaster, cursor) as reader:
            yield reader

    async def stop(self, turn_id: str | None = None) -> bool:
        """End the turn `turn_id`, or the running and queued turns, and wait until they have ended.

        A named turn that has not been sent yet ends as soon as it is. Returns whether this call
        stopped a turn.
        """
        turn_id = None if turn_id is None else validate_id("turn_id", turn_id)
        return await stop_turns(self._node, self.id, self.user, turn_id)

    async def info(self) -> SessionInfo:
        """Return the session's state."""
        return SessionInfo.from_record(await self._load_for_reading())

    async def ended_unread(self) -> bool:
        """Return whether the latest turn has ended, with no reader attached at the time."""
        turn = (await self._load_for_reading()).turn
        return bool(turn and turn.ended_unread)

    async def update(
        self, *, title: str | None = None, metadata: Mapping[str, Any] | None = None
    ) -> SessionInfo:
        """Replace the session's `title` or its JSON `metadata`, and return its state.

        Raises `InvalidRequest` for an invalid argument, and `TooLarge` if `metadata` is larger
        than `max_context_bytes`.
        """
        node, fields = self._node, dict[str, Any]()
        if title is not None:
            fields.update(title=validate_title(title), is_title_set=True)
        if metadata is not None:
            if not isinstance(metadata, Mapping):
                raise InvalidRequest("metadata must be an object")
            fields["metadata"] = validate_json("metadata", dict(metadata))
            require_size("metadata", fields["metadata"], node.limits, "max_context_bytes")
        while True:
            change = build_control_change(await self._load_for_reading(), **fields)
            if await node.store.write(change):
                return SessionInfo.from_record(change.session)

    async def get_state(self) -> dict[str, Any]:
        """Return the session's stored `turn.state`, without the keys that begin with `_`."""
        turn = (await self._load_for_reading()).turn
        key = turn.state_key if turn else None
        encoded = await self._node.store.get_entry(self.id, key) if key else None
        return get_visible_state(msgspec.json.decode(encoded)) if encoded else {}

    async def messages(self, last: int | None = None, *, superseded: bool = False) -> list[Message]:
        """Return the history, or its `last` messages.

        With `superseded`, it includes the messages that a rewind replaced, marked as such. A
        running turn's text joins the history at its next tool call, or at its end.
        """
        pages = await self.get_message_pages(last, superseded=superseded)
        return [message async for page in pages for message in page]

    async def get_message_pages(
        self, last: int | None = None, *, superseded: bool = False
    ) -> AsyncIterator[list[Message]]:
        """Return an iterator over what `messages` returns, which holds one page at a time."""
        if last is not None and not (isinstance(last, int) and last >= 0):
            raise InvalidRequest("last must be an integer, 0 or more")
        record = await self._load_for_reading()
        return self._node.repository.iterate_history(record, last, includes_superseded=superseded)

    async def turn(self, turn_id: str | None = None, *, after: Cursor = None) -> TurnInfo:
        """Return the turn `turn_id`, or the one with the frame `after` a cursor, or the latest.

        Raises `NotFound` if there is no such turn.
        """
        node, cursor = self._node, replay.parse_cursor(after)
        record = await self._load_for_reading()
        if turn_id is None:
            turn = await replay.find_turn_after_cursor(node.store, record, cursor)
        else:
            turn = await node.repository.get_turn(record, validate_id("turn_id", turn_id))
        if turn is None:
            raise NotFound("no such turn")
        messages = await node.repository.read_turn_messages(record, turn)
        return TurnInfo(
            turn.id,
            str(turn.first_id),
            str(turn.last_id) if turn.last_id else None,
            get_terminal_frame(turn),
            messages,
            None if cursor is None else await self._rebuild_frames(turn, messages, cursor),
        )

    async def delete(self) -> None:
        """Stop the session's turns, remove all that is stored of it, and end its readers."""
        node = self._node
        await node.repository.get_session(self.id, self.user)
        with suppress(StoreError):  # a full store cannot save the ending, but it can delete
            await self.stop()
        await node.store.delete_session(self.id)
        node.registry.close_deleted_session(self.id)
        node.store.coordinator.notify(None, Notification("deleted", self.id))

    def statistics(self) -> SessionStatistics:
        """Return the session's turns and readers in this process."""
        live = self._node.registry.get(self.id)
        if live is None or live.owner != self.user:
            return SessionStatistics(False, 0, 0, 0, False)
        channels = [e.send_channel.statistics() for e in live.executions if e.send_channel]
        return SessionStatistics(
            running=bool(channels),
            queued_turns=len(live.executions) - len(channels),
            readers=sum(reader.is_attached for reader in live.readers),
            frames_in_channel=sum(channel.current_buffer_used for channel in channels),
            agent_blocked=any(channel.tasks_waiting_send for channel in channels),
        )

    async def _load_for_reading(self) -> SessionRecord:
        record = await self._node.repository.get_session(self.id, self.user)
        return await scheduler.try_recover_session(self._node, record)

    async def _rebuild_frames(
        self, turn: TurnRecord, messages: list[Message], cursor: int
    ) -> list[Frame] | None:
        if (terminal_frame := get_terminal_frame(turn)) is None:
            return None
        if cursor >= (turn.last_id or 0):
            return []
        sizes: list[int] = []
        if sent_count := max(cursor - turn.first_id + 1, 0):
            encoded = await self._node.store.get_entry(self.id, TEXT_SIZES_PREFIX + turn.id)
            if encoded:
                sizes = msgspec.msgpack.decode(encoded)[:sent_count]
            elif cursor + 1 < (turn.last_id or 0):  # format 1 kept no sizes
                return None
        streamed = [message for message in messages if message.event_id]
        return [*build_frames(streamed, cursor if sent_count else 0, sizes), terminal_frame]

    def _find_next_broadcaster(self, record: SessionRecord) -> FrameBroadcaster | None:
        """Return the broadcaster of the turn that is about to start, if there is one."""
        if record.ready_turns:
            return scheduler.get_broadcaster(self._node, record, record.ready_turns[0])
        executions = self._node.registry.list_executions(self.id, self.user)
        return next((e.broadcaster for e in executions if not e.broadcaster.has_ended), None)

    @asynccontextmanager
    async def _submit(
        self, caller: scheduler.Caller, request: TurnRequest, cursor: int | None
    ) -> AsyncIterator[Reader]:
        broadcaster, execution = await scheduler.submit_turn(self._node, caller, request, cursor)
        with self._open_reader(broadcaster, cursor) as reader:
            if execution:
                may_wait = execution.request.if_busy in ("queue", "steer")
                await execution.wait_until(
                    lambda e: e.has_started or e.is_settled or (may_wait and e.is_enqueued)
                )
                is_accepted = execution.has_started or (may_wait and execution.is_enqueued)
                if execution.error and not is_accepted:
                    raise execution.error
            yield reader

    @contextmanager
    def _open_reader(self, broadcaster: FrameBroadcaster, cursor: int | None) -> Iterator[Reader]:
        node = self._node
        live = node.registry.enter(self.id, self.user)
        reader = Reader(broadcaster, cursor or 0, node.limits, node.timers)
        if len(live.readers) >= node.limits.max_readers:
            attached = [other for other in live.readers if other.is_attached]
            if len(attached) >= node.limits.max_readers:
                min(attached, key=lambda other: other.active_at).evict()
        live.readers.add(reader)
        if (
            broadcaster.first_id
            and max(reader.cursor, broadcaster.first_id - 1) < broadcaster.last_id
        ):
            node.reporter.replay_count += 1
        try:
            yield reader
        finally:
            reader.detach()
            live.readers.remove(reader)
            node.registry.release(live)
