"""The peers by name, each with its start command and the interface that its clients use."""

import attrs

from bench import routes
from bench.connections import Connection, Http1Connection, Http2Connection
from bench.routes import Route


@attrs.frozen
class Peer:
    command: str
    """Arguments for Python. `Server` substitutes the placeholders in braces."""
    route: Route | None = routes.NATIVE
    """None for a peer that runs its turns under `peers/host.py`."""
    protocol: type[Connection] = Http1Connection
    store: str = "{directory}/trioflux.db"

    @property
    def needs_redis(self) -> bool:
        return self.store == "{redis}"

    @property
    def needs_postgres(self) -> bool:
        return self.store == "{postgres}"


def _build_uvicorn_command(module: str) -> str:
    options = "--loop uvloop --http httptools --no-access-log --timeout-keep-alive 120"
    return f"-m uvicorn bench.peers.{module}:app --port {{port}} {options}"


_SERVE = "-m trioflux serve --port {port}"
_RELAY = f"{_SERVE} --model mock --base-url {{model}}"
_TLS = f"{_RELAY} --certfile {{certificate}} --keyfile {{certificate}}"
_EMBEDDED = "-m bench.peers.embedded"

PEERS = {
    "direct": Peer("", routes.OPENAI),
    "usual": Peer(_build_uvicorn_command("usual"), routes.CHAT),
    "bare": Peer(_build_uvicorn_command("bare"), routes.CHAT),
    "resumable": Peer(_build_uvicorn_command("resumable"), routes.RESUMABLE, store="{redis}"),
    "taskgroup": Peer("-m bench.peers.taskgroup", None),
    "embedded": Peer(_EMBEDDED, None, store="memory"),
    "embedded-sqlite": Peer(_EMBEDDED, None),
    "trioflux": Peer(_RELAY),
    "memory": Peer(f"{_RELAY} --store {{store}}", store="memory"),
    # Both peers get Redis's default `appendfsync everysec`, which before 7.2 needs the flag.
    "redis": Peer(f"{_RELAY} --store {{store}} --allow-forgetful-redis", store="{redis}"),
    "postgres": Peer(f"{_RELAY} --store {{store}}", store="{postgres}"),
    "chat": Peer(_RELAY, routes.CHAT),
    "openai": Peer(_RELAY, routes.OPENAI),
    "ai-sdk": Peer(_RELAY, routes.AI_SDK),
    "ag-ui": Peer(_RELAY, routes.AG_UI),
    "mcp": Peer(_RELAY, routes.MCP),
    "bridge": Peer(f"{_SERVE} bench.peers.bridged:agent"),
    "tls": Peer(_TLS),
    "http2": Peer(_TLS, protocol=Http2Connection),
    "anthropic-model": Peer(f"{_RELAY} --api anthropic"),
    "tls-model": Peer(f"{_SERVE} --model mock --base-url {{tls_model}}"),
}
