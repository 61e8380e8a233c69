"""The transports, TLS context and timers that a runtime's models share."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx
import trio

from trioflux.core.errors import UpstreamError
from trioflux.models.http.transport import Transport
from trioflux.tasks.timers import TimerQueue, open_timer_queue


class ConnectionManager:
    """Owns the direct transport and one transport per proxy. `timers` runs their timeouts."""

    def __init__(self, timers: TimerQueue) -> None:
        self.timers = timers
        self._direct_transport = Transport(self._get_ssl_context, timers)
        self._proxy_transports: dict[str, httpx.AsyncHTTPTransport] = {}
        self._ssl_context: ssl.SSLContext | None = None
        self._ssl_context_lock = trio.Lock()

    async def get_transport(self, proxy: str | None) -> httpx.AsyncBaseTransport:
        """Return the transport for the URL `proxy`, or the direct transport for None.

        Raises `UpstreamError` if httpx does not support the proxy.
        """
        if proxy is None:
            return self._direct_transport
        ssl_context = await self._get_ssl_context()
        if proxy not in self._proxy_transports:
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)
            try:
                transport = httpx.AsyncHTTPTransport(verify=ssl_context, proxy=proxy, limits=limits)
            except (ImportError, ValueError, httpx.InvalidURL):  # their text may quote a password
                raise UpstreamError(
                    "the proxy URL in HTTPS_PROXY or ALL_PROXY is not supported: "
                    "use http://, or install httpx[socks] for socks5://"
                ) from None
            self._proxy_transports[proxy] = transport
        return self._proxy_transports[proxy]

    async def aclose(self) -> None:
        """Close every transport."""
        for transport in (self._direct_transport, *self._proxy_transports.values()):
            await transport.aclose()

    async def _get_ssl_context(self) -> ssl.SSLContext:
        while self._ssl_context is None:
            async with self._ssl_context_lock:
                # Loading the certificates takes tens of milliseconds.
                self._ssl_context = self._ssl_context or await trio.to_thread.run_sync(
                    httpx.create_ssl_context, abandon_on_cancel=True
                )
        return self._ssl_context


@asynccontextmanager
async def open_connection_manager() -> AsyncIterator[ConnectionManager]:
    """Open the connection manager of a runtime. Pass this function to `Resources.get`."""
    async with open_timer_queue() as timers:
        manager = ConnectionManager(timers)
        try:
            yield manager
        finally:
            with trio.CancelScope(shield=True):
                await manager.aclose()
