"""The public runtime: creating and listing sessions, statistics, health and draining."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, get_args

import attrs
import trio

from trioflux.core.encoding import replace_surrogates
from trioflux.core.errors import Conflict, InvalidRequest, StoreError, Unavailable
from trioflux.core.files import is_file_id
from trioflux.core.frames import HANDED_OVER, SERVER_SHUTDOWN, STOPPED
from trioflux.core.history import validate_history
from trioflux.core.interrupts import ClientTool
from trioflux.core.messages import Message
from trioflux.core.records import SessionRecord
from trioflux.core.requests import generate_id, validate_id, validate_user
from trioflux.runtime.node import Node
from trioflux.runtime.registry import READER_CLOSE_TIMEOUT_SECONDS
from trioflux.runtime.reports import TurnReport
from trioflux.runtime.repository import SessionRepository
from trioflux.runtime.scheduling.scheduler import try_recover_session
from trioflux.runtime.session import Session
from trioflux.runtime.views import OwnedSessionPage, RuntimeStatistics, SessionInfo, SessionPage
from trioflux.session.reader import Reader
from trioflux.stores import MemoryStore
from trioflux.stores.base import SessionOrder
from trioflux.tasks.read_throttle import ReadThrottle

MAX_PAGE_SIZE = 1000
_MAX_CHAT_LENGTH = 10_000


class Runtime:
    """Runs one agent's sessions. `open_runtime` creates it.

    Attributes:
        limits: Its `Limits`.
        files: Its uploaded `Files`.
    """

    def __init__(self, node: Node, read_throttle: ReadThrottle, closed: trio.Event) -> None:
        self.limits = node.limits
        self.store = node.store
        self.files = node.files
        self._node = node
        self._read_throttle = read_throttle
        self._closed = closed

    async def create_session(
        self,
        *,
        user: str | None = None,
        id: str | None = None,
        history: Sequence[Message] = (),
        chat: tuple[str, str] | None = None,
    ) -> Session:
        """Create a session that `user` owns, with a random or given `id`, starting from `history`.

        `chat` is the protocol and the client's own id, for a chat that a client has named.

        Raises:
            InvalidRequest: An argument is invalid.
            Conflict: A session with this `id` exists.
            RateLimited: The user is over `max_sessions_per_minute`.
            TooLarge: The session or its owner would be over a quota.
        """
        node, id = self._node, generate_id() if id is None else validate_id("id", id)
        session, messages = self.session(id, user=user, chat=chat), validate_history(history)
        file_ids = [id for m in messages for id in m.attachment_ids if is_file_id(id)]
        for file_id in file_ids:
            await self.files.get_info(file_id, user=session.user)
        node.admission.admit_session(session.user)
        change = node.repository.build_create_change(id, session.user, messages, chat)
        if not await self.store.write(attrs.evolve(change, file_ids=file_ids)):
            raise Conflict("a session with this id exists")
        session.created = SessionInfo.from_record(change.session)
        return session

    def session(
        self, id: str, *, user: str | None = None, chat: tuple[str, str] | None = None
    ) -> Session:
        """Return a handle to the session `id` as `user`, without checking that it exists.

        `chat` is as in `create_session`, for a `stream` that creates the session.
        """
        if not isinstance(id, str):
            raise InvalidRequest(f"id must be a string, not {type(id).__name__}")
        if chat is not None and not all(
            len(p) <= _MAX_CHAT_LENGTH and replace_surrogates(p) == p for p in chat
        ):
            raise InvalidRequest(
                f"a chat's id must be Unicode of at most {_MAX_CHAT_LENGTH} characters"
            )
        return Session(self._node, str.__str__(id), validate_user(user), chat)

    async def get_session(self, id: str, *, user: str | None = None) -> Session:
        """Return a handle to the session `id`. Raises `NotFound` unless `user` owns it."""
        session = self.session(id, user=user)
        await session.info()
        return session

    async def list_sessions(
        self,
        *,
        user: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
        order: SessionOrder = "created",
    ) -> SessionPage:
        """Return up to `limit` of the sessions of `user`, the latest `created` or `updated` first.

        `cursor` is the `next_cursor` of the previous page. Raises `InvalidRequest`.
        """
        if order not in get_args(SessionOrder):
            raise InvalidRequest("order must be created or updated")
        before, owner = _parse_page(limit, cursor), validate_user(user)
        records = await self.store.list_sessions(owner, limit + 1, before, order)
        page = [await try_recover_session(self._node, record) for record in records[:limit]]
        infos = [SessionInfo.from_record(record) for record in page]
        return SessionPage(infos, _format_next_cursor(records, limit, order))

    async def list_all_sessions(
        self, *, limit: int = 50, cursor: str | None = None
    ) -> OwnedSessionPage:
        """Return up to `limit` of all users' sessions, least recently used first.

        `cursor` is the `next_cursor` of the previous page. Raises `InvalidRequest`.
        """
        after = _parse_page(limit, cursor)
        records = await self.store.scan_sessions(limit + 1, after)
        pairs = [(record.owner, SessionInfo.from_record(record)) for record in records[:limit]]
        return OwnedSessionPage(pairs, _format_next_cursor(records, limit, "updated"))

    @asynccontextmanager
    async def one_shot(
        self,
        content: str,
        attachment_ids: Sequence[str] = (),
        *,
        history: Sequence[Message] = (),
        user: str | None = None,
        sampling: Mapping[str, Any] | None = None,
        context: Any = None,
        client_tools: Sequence[ClientTool | Mapping[str, Any]] = (),
        claims: Mapping[str, Any] | None = None,
        access_token: str | None = None,
    ) -> AsyncIterator[Reader]:
        """Run one turn that keeps no session, and yield its `Reader`.

        The arguments and exceptions are those of `Session.stream`. `content` may be empty if
        `history` ends in tool results. Leaving the block stops the turn, and waits
        for the agent to exit.
        """
        repository = SessionRepository(MemoryStore())
        node = attrs.evolve(self._node, repository=repository, keeps_sessions=False)
        session = Session(node, generate_id(), validate_user(user))
        stream = session.stream(
            content,
            attachment_ids,
            history=history,
            sampling=sampling,
            create=True,
            context=context,
            client_tools=client_tools,
            claims=claims,
            access_token=access_token,
        )
        try:
            async with stream as reader:
                yield reader
        finally:
            for execution in node.registry.list_executions(session.id, session.user):
                execution.end(STOPPED)
                with trio.CancelScope(shield=True):
                    await execution.wait_until(lambda execution: execution.is_settled)

    def add_listener(self, listener: Callable[[TurnReport], None]) -> None:
        """Call `listener` with the `TurnReport` of each turn that this runtime ends."""
        self._node.reporter.listeners.append(listener)

    def statistics(self) -> RuntimeStatistics:
        """Return the runtime's counters."""
        node = self._node
        return RuntimeStatistics(
            live_turns=node.admission.live_turn_count,
            readers=sum(reader.is_attached for reader in node.registry.list_readers()),
            replays=node.reporter.replay_count,
            draining=node.admission.is_draining,
            paced=self._read_throttle.is_active,
            unresponsive_agents=node.reporter.unresponsive_agent_count,
            unresponsive_agents_total=node.reporter.total_unresponsive_agent_count,
        )

    async def check_health(self) -> None:
        """Raise `Unavailable` if the runtime is draining, or its store cannot take writes."""
        if self._node.admission.is_draining:
            raise Unavailable("the server is shutting down", retry_after=1)
        # A small write can succeed on a store that has no space for a turn's.
        if any(e.error and e.has_started for e in self._node.registry.list_all_executions()):
            raise StoreError("the store has failed, and a turn is not saved yet")
        await self.store.check_writable()

    async def drain(self, seconds: float | None = None) -> None:
        """Refuse new turns, and give running ones `seconds` (or `drain_seconds`) to finish.

        Then resumable and queued turns are handed over, if the store is persistent. The rest end
        as `server_shutdown`, and sockets that take no more data are closed.
        """
        admission, registry = self._node.admission, self._node.registry
        admission.is_draining = True
        with trio.move_on_after(self.limits.drain_seconds if seconds is None else seconds):
            await admission.wait_until_idle()
        for execution in registry.list_all_executions():
            is_waiting = not execution.has_started and execution.broadcaster.store.is_persistent
            if execution.is_resumable or is_waiting:
                execution.hand_over()
            else:
                execution.end(SERVER_SHUTDOWN)
            execution.disable_store_retries()
            registry.wake_waiters(execution.broadcaster.session_id)
        await admission.wait_until_idle()
        for reader in registry.list_readers():
            if reader.abort_response:
                reader.broadcaster.fail(HANDED_OVER)
        with trio.move_on_after(READER_CLOSE_TIMEOUT_SECONDS):
            while any(
                r.abort_response and r.broadcaster.has_ended for r in registry.list_readers()
            ):
                await trio.sleep(READER_CLOSE_TIMEOUT_SECONDS / 100)
        for reader in registry.list_readers():
            reader.evict()

    async def wait_closed(self) -> None:
        """Wait until the store is closed. Only unresponsive agents can still be running then."""
        await self._closed.wait()


def _format_next_cursor(
    records: list[SessionRecord], limit: int, order: SessionOrder
) -> str | None:
    last = records[limit - 1] if len(records) > limit else None
    return f"{getattr(last, f'{order}_at')!r}_{last.id}" if last else None


def _parse_page(limit: int, cursor: str | None) -> tuple[float, str] | None:
    if not (isinstance(limit, int) and 1 <= limit <= MAX_PAGE_SIZE):
        raise InvalidRequest(f"limit must be from 1 to {MAX_PAGE_SIZE}")
    if not cursor:
        return None
    try:
        timestamp, _, id = str(cursor).partition("_")
        return float(timestamp), validate_id("cursor", id)
    except (ValueError, InvalidRequest):
        raise InvalidRequest("cursor must be the next_cursor of an earlier page") from None
