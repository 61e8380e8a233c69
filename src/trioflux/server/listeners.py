"""The accept loop, which replaces Hypercorn's in order to create trioflux's `Connection`."""

import socket
import ssl
from collections.abc import Awaitable, Callable
from typing import Any

import trio
from hypercorn.config import Config, Sockets
from hypercorn.trio.lifespan import Lifespan
from hypercorn.trio.statsd import StatsdLogger
from hypercorn.trio.udp_server import UDPServer
from hypercorn.typing import ConnectionState
from hypercorn.utils import repr_socket_addr

from trioflux.server.connection import Connection, ServerState

_ACCEPTS_PER_CHECKPOINT = 16


class _BatchListener(trio.abc.Listener[Connection]):
    """Accepts several connections per pass of the event loop. Trio's listener accepts one."""

    def __init__(
        self, server: ServerState, ssl_context: ssl.SSLContext | None, sock: socket.socket
    ) -> None:
        self._server = server
        self._ssl_context = ssl_context
        self._socket = sock
        self._trio_listener = trio.SocketListener(trio.socket.from_stdlib_socket(sock))
        self._accept_count = 0

    async def accept(self) -> Connection:
        return Connection(self._server, self._ssl_context, await self._accept_socket())

    async def aclose(self) -> None:
        await self._trio_listener.aclose()

    async def _accept_socket(self) -> socket.socket:
        self._accept_count += 1
        if not self._accept_count % _ACCEPTS_PER_CHECKPOINT:
            await trio.lowlevel.checkpoint()
        while True:
            try:
                return self._socket.accept()[0]
            except BlockingIOError:
                await trio.lowlevel.wait_readable(self._socket)
            except OSError:  # Trio's listener ignores transient errors, and raises the others
                stream = await self._trio_listener.accept()
                return socket.socket(fileno=stream.socket.detach())


def start_listening(sockets: Sockets, config: Config) -> Sockets:
    """Make the TCP `sockets` listen with the backlog of `config`, and return them."""
    for sock in (*sockets.secure_sockets, *sockets.insecure_sockets):
        sock.listen(config.backlog)
    return sockets


async def run_server(
    server: ServerState,
    sockets: Sockets | None,
    wait_for_shutdown: Callable[[], Awaitable[None]],
    task_status: trio.TaskStatus[list[str]],
) -> None:
    """Run the app's startup, serve connections, and then run the app's shutdown.

    Args:
        server: The app and its configuration.
        sockets: Listening sockets, or None to create those that the configuration names.
        wait_for_shutdown: Returns when the server must stop accepting connections.
        task_status: Receives the server's URLs once it accepts connections.
    """
    config = server.config
    config.set_statsd_logger_class(StatsdLogger)
    lifespan = Lifespan(server.app, config, server.lifespan_state)
    async with trio.open_nursery() as lifespan_nursery:
        await lifespan_nursery.start(lifespan.handle_lifespan)
        await lifespan.wait_for_startup()
        async with trio.open_nursery() as handlers:
            sockets = sockets or start_listening(config.create_sockets(), config)
            listeners, urls = await _open_listeners(server, sockets, handlers)
            task_status.started(urls)
            try:
                async with trio.open_nursery() as nursery:
                    await nursery.start(_accept_connections, listeners, handlers)
                    await wait_for_shutdown()
                    nursery.cancel_scope.cancel()
            except* KeyboardInterrupt:
                pass
            finally:
                await server.context.terminated.set()
                handlers.cancel_scope.deadline = trio.current_time() + config.graceful_timeout
        await lifespan.wait_for_shutdown()
        lifespan_nursery.cancel_scope.cancel()


async def _accept_connections(
    listeners: list[_BatchListener], handlers: trio.Nursery, task_status: trio.TaskStatus[Any]
) -> None:
    await trio.serve_listeners(
        Connection.run, listeners, handler_nursery=handlers, task_status=task_status
    )


async def _open_listeners(
    server: ServerState, sockets: Sockets, handlers: trio.Nursery
) -> tuple[list[_BatchListener], list[str]]:
    """Return the TCP listeners and their URLs, and start any QUIC servers in `handlers`."""
    config, listeners, urls = server.config, [], []
    for scheme, ssl_context, tcp_sockets in (
        ("https", config.create_ssl_context(), sockets.secure_sockets),
        ("http", None, sockets.insecure_sockets),
    ):
        for sock in tcp_sockets:
            listeners.append(_BatchListener(server, ssl_context, sock))
            urls.append(f"{scheme}://{repr_socket_addr(sock.family, sock.getsockname())}")
            await config.log.info(f"Running on {urls[-1]} (CTRL + C to quit)")
    for sock in sockets.quic_sockets:
        state = ConnectionState(server.lifespan_state.copy())
        await handlers.start(UDPServer(server.app, config, server.context, state, sock).run)
        address = repr_socket_addr(sock.family, sock.getsockname())
        await config.log.info(f"Running on https://{address} (QUIC) (CTRL + C to quit)")
    return listeners, urls
