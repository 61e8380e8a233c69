"""The client and its sessions, which mirror the embedded API."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, Literal

import attrs
import httpx
import trio

from trioflux.client.api import Api, TokenSource
from trioflux.client.errors import call_with_retries, is_resend_requested, is_retryable
from trioflux.client.files import RemoteFiles
from trioflux.client.records import (
    MessageList,
    SessionPage,
    SessionState,
    StateResult,
    StopResult,
    UserResult,
)
from trioflux.client.stream import SessionReference, StartRequest, Stream
from trioflux.core.encoding import replace_surrogates
from trioflux.core.errors import Conflict, InvalidRequest, TriofluxError
from trioflux.core.interrupts import ClientTool
from trioflux.core.messages import Message
from trioflux.core.requests import NO_RESULT, IfBusy

DEFAULT_URL = "http://127.0.0.1:8000"
# The maximum time that a cancellation waits for its stop request.
_STOP_TIMEOUT_SECONDS = 5

OnParseError = Callable[[str], object] | None
ClientTools = Sequence[ClientTool | Mapping[str, Any]]


@asynccontextmanager
async def open_client(
    url: str = DEFAULT_URL,
    *,
    token: str | TokenSource | None = None,
    refresh_token: TokenSource | None = None,
    http_client: httpx.AsyncClient | None = None,
) -> AsyncIterator["Client"]:
    """Open a `Client` for the duration of an `async with` block.

    Args:
        url: The server's base URL.
        token: A bearer token, or a sync or async function that is called before each request.
        refresh_token: Called once for any number of concurrent 401 responses. It returns the new
            token, or renews the one that `token` returns.
        http_client: The httpx client to use. It is not closed on exit.

    Raises:
        ConfigError: `url` is not an http or https URL.
    """
    async with contextlib.AsyncExitStack() as stack:
        if http_client is None:
            # No connection limit: a stop request could otherwise wait behind the streams to stop.
            default_client = httpx.AsyncClient(limits=httpx.Limits(max_keepalive_connections=20))
            http_client = await stack.enter_async_context(default_client)
        yield Client(Api(http_client, url, token, refresh_token))


class Client:
    """A trioflux server's client. Create one with `open_client`.

    Attributes:
        files: The user's uploaded `RemoteFiles`.
    """

    def __init__(self, api: Api) -> None:
        self.files = RemoteFiles(api)
        self._api = api

    async def get_user(self) -> str | None:
        """Return the authenticated user's name, or None if the server has no authentication."""
        return (await self._api.request_json("GET", "/me", UserResult)).user

    def prepare_session(self) -> "RemoteSession":
        """Return a handle for a new session, which its first `stream` creates in one request."""
        return RemoteSession(self._api, "", creates_session=True)

    async def create_session(self) -> "RemoteSession":
        """Create and return a session. Retries after a 503 with `Retry-After`."""
        request = partial(self._api.request_json, "POST", "/sessions", SessionState, {})
        return self.session((await call_with_retries(request, is_resend_requested)).id)

    def session(self, id: str) -> "RemoteSession":
        """Return a handle for the session `id`, whose methods raise `NotFound` if it is missing."""
        return RemoteSession(self._api, id)

    async def list_sessions(
        self,
        limit: int | None = None,
        cursor: str | None = None,
        *,
        order: Literal["created", "updated"] | None = None,
    ) -> SessionPage:
        """Return up to `limit` sessions, from a previous page's `cursor`.

        The latest `created` (the default) or `updated` is first, as `order` says.
        """
        return await self._api.request_json(
            "GET", "/sessions", SessionPage, limit=limit, cursor=cursor, order=order
        )


class RemoteSession:
    """A session on the server.

    Cancellation or Ctrl-C inside the `async with` of `stream` or `resume` stops the turn. Any other
    exit, and any exit from `attach`, only detaches.
    """

    def __init__(self, api: Api, id: str, *, creates_session: bool = False) -> None:
        self._api = api
        self._reference = SessionReference(id)
        self._creates_session = creates_session
        self._first_request: StartRequest | None = None
        self._is_creating = False

    @property
    def id(self) -> str:
        """The session's id. After `prepare_session`, it is empty until a `stream` has opened."""
        return self._reference.id

    @property
    def _path(self) -> str:
        return self._reference.path

    def stream(
        self,
        content: str,
        attachment_ids: Sequence[str] = (),
        *,
        turn_id: str | None = None,
        if_busy: IfBusy | None = None,
        detach_seconds: float | None = None,
        message_id: str | None = None,
        rewind_to: str | None = None,
        after: str | int | None = None,
        context: Any = None,
        client_tools: ClientTools = (),
        stop_on_cancel: bool = True,
        on_parse_error: OnParseError = None,
    ) -> AbstractAsyncContextManager[Stream]:
        """Send a message. Returns a context manager that yields the new turn's `Stream`.

        Args:
            content: The message text.
            attachment_ids: The ids of uploaded files, or opaque ids for the agent.
            turn_id: The idempotency key, random by default. Reusing one attaches to its turn.
            if_busy: What to do if the session has a running turn. The stream of a message that is
                sent with `steer` follows that turn.
            detach_seconds: How long the turn may run without a reader.
            message_id: The message's id in the history.
            rewind_to: The id of a user message to supersede, with all later messages.
            after: The last event id received, when steering a turn or attaching to it again.
            context: JSON that reaches the agent as `turn.context`.
            client_tools: Tools that the caller runs, each `{name, description, parameters}`.
            stop_on_cancel: Whether cancelling the block stops the turn.
            on_parse_error: Called with the raw text of each malformed frame.

        Raises:
            TriofluxError: On entry, if the server rejects the message or is unreachable.
        """
        turn_id = replace_surrogates(turn_id or secrets.token_hex(12))
        start_request = _build_start_request(
            "/stream",
            content=content,
            attachment_ids=attachment_ids,
            turn_id=turn_id,
            if_busy=if_busy,
            detach_seconds=detach_seconds,
            message_id=message_id,
            rewind_to=rewind_to,
            context=context,
            client_tools=list(client_tools) or None,
        )
        return self._open_stream(
            start_request, turn_id, _parse_cursor(after), on_parse_error, stop_on_cancel
        )

    def resume(
        self,
        interrupt_id: str,
        decision: Literal["approve", "reject"] | None = None,
        modified_args: dict[str, Any] | None = None,
        *,
        reason: str | None = None,
        result: Any = NO_RESULT,
        error: str | None = None,
        turn_id: str | None = None,
        detach_seconds: float | None = None,
        context: Any = None,
        client_tools: ClientTools = (),
        stop_on_cancel: bool = True,
        on_parse_error: OnParseError = None,
    ) -> AbstractAsyncContextManager[Stream]:
        """Answer an interrupt. Returns a context manager that yields the new turn's `Stream`.

        Args:
            interrupt_id: The pending interrupt's id.
            decision: Whether the tool call may run, for an approval.
            modified_args: Arguments that replace those of the model.
            reason: Why the call is rejected. The model is told.
            result: The JSON result of a client tool, instead of a `decision`.
            error: Why a client tool failed, instead of a `result`.
            turn_id: The new turn's id. It defaults to `interrupt_id`.
            detach_seconds: How long the turn may run without a reader.
            context: As in `stream`. It defaults to the interrupted turn's.
            client_tools: As in `stream`. It defaults to the interrupted turn's.
            stop_on_cancel: Whether cancelling the block stops the turn.
            on_parse_error: Called with the raw text of each malformed frame.

        Raises:
            TriofluxError: On entry, if the server rejects the decision or is unreachable.
        """
        start_request = _build_start_request(
            "/resume",
            interrupt_id=interrupt_id,
            decision=decision,
            modified_args=modified_args,
            reason=reason,
            error=error,
            turn_id=turn_id,
            detach_seconds=detach_seconds,
            context=context,
            client_tools=list(client_tools) or None,
        )
        if result is not NO_RESULT:
            start_request.body["result"] = result
        return self._open_stream(
            start_request, turn_id or interrupt_id, None, on_parse_error, stop_on_cancel
        )

    def attach(
        self, after: str | int | None = None, *, on_parse_error: OnParseError = None
    ) -> AbstractAsyncContextManager[Stream]:
        """Return a context manager that yields a `Stream` up to the next terminal frame.

        Args:
            after: The last event id received, or None to read the latest turn from its start.
            on_parse_error: Called with the raw text of each malformed frame.

        Raises:
            InvalidRequest: `after` is not a non-negative integer.
        """
        return self._open_stream(None, None, _parse_cursor(after), on_parse_error, False)

    async def stop(self, turn_id: str | None = None) -> bool:
        """Stop the turn `turn_id`, or the running one, and wait until it has ended.

        Returns whether a turn was stopped. Transient errors are retried only with a `turn_id`.
        """
        if not self.id and self._first_request:
            # The request may have arrived, and only repeating it reveals the session's id.
            stream = Stream(self._api, self._reference, self._first_request, None, None, None)
            try:
                await stream.open()
            finally:
                await stream.disconnect()
        body = {"turn_id": turn_id} if turn_id else {}
        request = partial(self._api.request_json, "POST", f"{self._path}/stop", StopResult, body)
        # Without `turn_id`, a retry could stop a later turn.
        return (await (call_with_retries(request, is_retryable) if turn_id else request())).stopped

    async def info(self) -> SessionState:
        """Return the session's current state."""
        return await self._api.request_json("GET", self._path, SessionState)

    async def update(
        self, *, title: str | None = None, metadata: Mapping[str, Any] | None = None
    ) -> SessionState:
        """Replace the session's `title` or its JSON `metadata`, and return its state."""
        body = {"title": title, "metadata": None if metadata is None else dict(metadata)}
        return await self._api.request_json("PATCH", self._path, SessionState, body)

    async def get_state(self) -> dict[str, Any]:
        """Return the session's stored `turn.state`, without the keys that begin with `_`."""
        return (await self._api.request_json("GET", f"{self._path}/state", StateResult)).state

    async def messages(self, last: int | None = None, *, superseded: bool = False) -> list[Message]:
        """Return the history, or its `last` messages, and with `superseded` the replaced ones."""
        query = {"last": last, "superseded": superseded or None}
        path = f"{self._path}/messages"
        return (await self._api.request_json("GET", path, MessageList, None, **query)).messages

    async def delete(self) -> None:
        """Stop the session's turns and delete it."""
        await self._api.request("DELETE", self._path)

    @asynccontextmanager
    async def _open_stream(
        self,
        start_request: StartRequest | None,
        turn_id: str | None,
        cursor: int | None,
        on_parse_error: OnParseError,
        stop_on_cancel: bool,
    ) -> AsyncIterator[Stream]:
        await trio.lowlevel.checkpoint_if_cancelled()  # no stop is needed before the request
        if self._is_creating:
            raise Conflict("the session's first message is still being sent")
        is_first = self._creates_session and not self.id
        if is_first and start_request and start_request.path == "/stream":
            start_request = self._first_request = attrs.evolve(start_request, creates_session=True)
        stream = Stream(self._api, self._reference, start_request, turn_id, cursor, on_parse_error)
        try:
            self._is_creating = is_first
            try:
                await stream.open()
            finally:
                self._is_creating = False
            yield stream
        except BaseException as error:
            if stop_on_cancel and not stream.ended and _is_cancellation(error):
                # A failed stop has no caller to report to. The turn then ends as abandoned.
                with (
                    trio.move_on_after(_STOP_TIMEOUT_SECONDS) as scope,
                    contextlib.suppress(TriofluxError),
                ):
                    scope.shield = True
                    await self.stop(stream.turn_id)
            raise
        finally:
            await stream.disconnect()


def _build_start_request(path: str, **fields: object) -> StartRequest:
    return StartRequest(path, {name: value for name, value in fields.items() if value is not None})


def _parse_cursor(after: str | int | None) -> int | None:
    if after is not None and not str(after).isdecimal():
        raise InvalidRequest(f"after must be an event id or 0, not {after!r}")
    return None if after is None else int(after)


def _is_cancellation(error: BaseException) -> bool:
    cancellation_types = (trio.Cancelled, KeyboardInterrupt)
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(cancellation_types) is not None
    return isinstance(error, cancellation_types)
