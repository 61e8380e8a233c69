"""A connection to an MCP server, through the official SDK's client."""

import logging
import os
import shutil
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from math import inf
from typing import Any, NoReturn

import attrs
import httpx2
import trio
from mcp import Client, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from trioflux.agents.mcp import process_supervisor
from trioflux.agents.mcp.address import HttpAddress, StdioAddress
from trioflux.agents.mcp.results import convert_result
from trioflux.agents.tools.base import (
    Arguments,
    ToolNotRunError,
    ToolOutcomeUnknownError,
)
from trioflux.core.errors import ConfigError
from trioflux.core.limits import MIB
from trioflux.tasks.exceptions import flatten_exception_group

logger = logging.getLogger("trioflux")

_CONNECT_TIMEOUT_SECONDS = 10
_SUBSCRIBE_TIMEOUT_SECONDS = 2
_RESUBSCRIBE_SECONDS = 5
_MAX_EVENT_BYTES = 16 * MIB


class McpSessionExpired(ToolNotRunError):
    """The server does not recognize the MCP session, so it did not run the call."""


@attrs.define
class McpConnection:
    label: str
    client: Client
    tools: list[types.Tool]
    lost: trio.Event
    closed: trio.Event

    async def refresh_tools(self) -> None:
        """List the tools again. If that fails, log it and keep the previous list."""
        try:
            with trio.fail_after(_CONNECT_TIMEOUT_SECONDS):
                self.tools = await _list_tools(self.client)
        except (MCPError, ValueError, trio.TooSlowError) as error:
            logger.warning("the MCP server %r did not list its tools: %r", self.label, error)

    async def call_tool(self, name: str, arguments: Arguments) -> Any:
        """Return the tool's result as text or JSON. Cancellation also cancels the remote call."""
        try:
            result = await self.client.call_tool(name, arguments)
        except SessionNotFoundError:
            self.lost.set()
            raise McpSessionExpired(
                "The tool's server has restarted, so the call was not run."
            ) from None
        except ConnectionClosedError:
            raise ToolOutcomeUnknownError(
                "The connection to the tool's server broke: outcome unknown."
            ) from None
        except MCPError as error:
            if error.code != types.INVALID_PARAMS:
                raise  # the message may come from any server exception, so it is only logged
            raise ToolNotRunError(f"The tool's server refused the arguments: {error}") from None
        return convert_result(result)


@asynccontextmanager
async def open_connection(
    address: HttpAddress | StdioAddress, start_seconds: float, on_tools_changed: Callable[[], None]
) -> AsyncIterator[McpConnection]:
    """Connect and list the tools. Raises `ConfigError` if that fails or the server is lost.

    `on_tools_changed` is called whenever the server's list of tools may have changed.
    """
    lost, closed = trio.Event(), trio.Event()

    async def handle_message(message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            on_tools_changed()

    try:
        with trio.move_on_after(start_seconds) as start_scope:
            async with AsyncExitStack() as stack:
                if isinstance(address, HttpAddress):
                    transport = _open_http_transport(
                        address, await stack.enter_async_context(_create_http_client(address))
                    )
                else:
                    transport = _open_stdio_transport(address, lost)
                client = await stack.enter_async_context(
                    Client(transport, cache=None, message_handler=handle_message)
                )
                async with trio.open_nursery() as nursery:
                    subscribed = trio.Event()
                    nursery.start_soon(_watch_tools, client, on_tools_changed, subscribed)
                    with trio.move_on_after(_SUBSCRIBE_TIMEOUT_SECONDS):
                        await subscribed.wait()
                    tools = await _list_tools(client)
                    connection = McpConnection(address.label, client, tools, lost, closed)
                    start_scope.deadline = inf
                    nursery.start_soon(_raise_when_lost, lost)
                    yield connection
                    nursery.cancel_scope.cancel()
                return
        raise TimeoutError(f"no response within {start_seconds:g} seconds")
    except Exception as error:
        first_error = flatten_exception_group(error)[0]
        cause = str(first_error) or type(first_error).__name__
        raise ConfigError(f"the MCP server {address.label!r} failed: {cause}") from None
    finally:
        closed.set()


async def _raise_when_lost(lost: trio.Event) -> NoReturn:
    await lost.wait()
    raise ConnectionError("the server exited or disconnected; the next call reconnects")


async def _watch_tools(
    client: Client, on_tools_changed: Callable[[], None], subscribed: trio.Event
) -> None:
    """Since revision 2026-07-28, a server sends notifications only to a subscription."""
    capability = client.server_capabilities.tools
    while capability and capability.list_changed:
        try:
            async with client.listen(tools_list_changed=True) as subscription:
                if subscribed.is_set():  # missed notifications are not replayed
                    on_tools_changed()
                subscribed.set()
                async for _ in subscription:
                    on_tools_changed()
        except ListenNotSupportedError:
            break
        except (MCPError, SubscriptionLost, TimeoutError) as error:
            logger.debug("the subscription to an MCP server's tools ended: %r", error)
        subscribed.set()
        await trio.sleep(_RESUBSCRIBE_SECONDS)
    subscribed.set()


async def _list_tools(client: Client) -> list[types.Tool]:
    page = await client.list_tools()
    tools = {tool.name: tool for tool in page.tools}
    used_cursors: set[str] = set()
    # An empty cursor is valid, but some servers mark the last page with it.
    while (cursor := page.next_cursor) is not None:
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError:
            if cursor:
                raise
            break
        tool_count = len(tools)
        tools.update((tool.name, tool) for tool in page.tools)
        if cursor in used_cursors and len(tools) == tool_count:
            break
        used_cursors.add(cursor)
    return list(tools.values())


def _create_http_client(address: HttpAddress) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        headers=address.headers,
        timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS),  # tools have timeouts
        limits=httpx2.Limits(max_connections=None),
        event_hooks={"response": [_normalize_session_error]},
    )


async def _normalize_session_error(response: httpx2.Response) -> None:
    """Many servers answer 400 to an unknown session, but the SDK recognizes only 404."""
    if response.status_code == 400 and "mcp-session-id" in response.request.headers:
        body = (await response.aread()).lower()
        if b"session" in body or str(types.INVALID_PARAMS).encode() not in body:
            response.status_code = 404


def _open_http_transport(address: HttpAddress, http_client: httpx2.AsyncClient) -> Any:
    return streamable_http_client(
        address.url,
        http_client=http_client,
        max_sse_event_size=_MAX_EVENT_BYTES,
        keep_open_on_network_error=True,
    )


@asynccontextmanager
async def _open_stdio_transport(address: StdioAddress, lost: trio.Event) -> AsyncIterator[Any]:
    """Start the command. It inherits only non-secret variables, such as PATH and HOME."""
    command = address.command
    if not shutil.which(command[0], path=address.env.get("PATH")):
        raise FileNotFoundError("there is no such program; a URL starts with http:// or https://")
    if sys.platform != "win32":  # on Windows, the SDK's job object ends the process tree
        command = [
            sys.executable,
            "-I",
            "-S",
            process_supervisor.__file__,
            str(os.getpid()),
            *command,
        ]
    parameters = StdioServerParameters(command=command[0], args=command[1:], env=address.env)
    send_channel, receive_channel = trio.open_memory_channel[Any](0)

    async def relay_messages(messages: Any) -> None:
        """Set `lost` at end of file, which the SDK reports only to calls in progress."""
        with send_channel, suppress(trio.BrokenResourceError):
            async for message in messages:
                await send_channel.send(message)
        lost.set()

    async with stdio_client(parameters, None) as (read, write), trio.open_nursery() as nursery:  # type: ignore[arg-type]
        nursery.start_soon(relay_messages, read)
        yield receive_channel, write
        nursery.cancel_scope.cancel()
