"""`trioflux serve`."""

import gc
import os
import ssl
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import click
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config, Sockets

from trioflux.cli.agent_options import agent_options, build_agent
from trioflux.cli.reloader import run_reloader, take_inherited_socket
from trioflux.core.errors import ConfigError
from trioflux.server.worker import serve_and_drain
from trioflux.web import create_app
from trioflux.web.access_control import is_loopback
from trioflux.web.service import Service
from trioflux.web.settings import ENV_PREFIX, build_click_options

_EXISTING_FILE = click.Path(exists=True, dir_okay=False)
_SERVICE_OPTIONS = build_click_options()


@click.command(context_settings={"auto_envvar_prefix": ENV_PREFIX, "max_content_width": 100})
@click.argument("target", metavar="[MODULE:AGENT]", required=False, envvar=f"{ENV_PREFIX}_AGENT")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="0 picks a free port.",
)
@click.option("--certfile", type=_EXISTING_FILE, help="Serve HTTPS with this PEM certificate.")
@click.option("--keyfile", type=_EXISTING_FILE, help="The private key, if it is not in --certfile.")
@click.option(
    "--keep-alive-seconds",
    type=click.FloatRange(0, min_open=True),
    default=Config.keep_alive_timeout,
    show_default=True,
    help="The timeout for an idle connection, and for receiving request headers.",
)
@click.option(
    "--reload",
    is_flag=True,
    help="Restart with no drain when a Python file changes. For development.",
)
@agent_options
def serve(
    target: str | None,
    host: str,
    port: int,
    certfile: str | None,
    keyfile: str | None,
    keep_alive_seconds: float,
    reload: bool,
    **options: Any,
) -> None:
    """Serve your agent, the built-in one on a --model, or a demo.

    Every option is also an environment variable: --base-url is TRIOFLUX_BASE_URL.
    """
    service_options = {
        str(option.name): options.pop(str(option.name)) for option in _SERVICE_OPTIONS
    }
    config = Config()
    config.bind = [f"{host}:{port}"]
    config.certfile, config.keyfile = certfile, keyfile or certfile
    config.keep_alive_timeout = keep_alive_seconds
    config.loglevel = "WARNING"
    if keyfile and not certfile:
        raise ConfigError("--keyfile needs --certfile")
    if file_descriptor := take_inherited_socket():
        config.bind = [f"fd://{file_descriptor}"]
        service_options["drain_seconds"] = 0
    elif reload:
        sockets = _bind_sockets(config)
        listener = (sockets.secure_sockets or sockets.insecure_sockets)[0]
        return run_reloader(listener, _list_source_directories(target))
    app = create_app(build_agent(target, **options), **service_options)
    _tune_process()
    startup_logger = _StartupLogger(_describe_access_policy(app.extensions["trioflux"], host))
    server = partial(serve_and_drain, sockets=_bind_sockets(config), task_status=startup_logger)
    trio.run(server, ASGIWrapper(app), config)


serve.params += _SERVICE_OPTIONS


def _list_source_directories(target: str | None) -> set[Path]:
    """Return the current directory, and that of `target` if it names a file."""
    file = Path((target or "").rpartition(":")[0])
    return {Path.cwd(), file.resolve().parent} if file.is_file() else {Path.cwd()}


def _bind_sockets(config: Config) -> Sockets:
    try:
        config.create_ssl_context()
        return config.create_sockets()
    except ssl.SSLError as error:
        raise ConfigError(f"cannot use the certificate and its key: {error}") from None
    except OSError as error:
        raise ConfigError(f"cannot listen on {config.bind[0]}: {error.strerror}") from None


@attrs.frozen
class _StartupLogger:
    """A Trio task status that prints the URL and `access_policy` once the server is ready."""

    access_policy: str

    def started(self, urls: Any = None) -> None:
        gc.freeze()
        click.echo(f"trioflux is serving on {urls[0]}\n{self.access_policy}", err=True)


def _describe_access_policy(service: Service, host: str) -> str:
    settings = service.settings
    if service.authenticate:
        return "Requests need a bearer token."
    hosts = ", ".join(["localhost", *settings.allow_host])
    if settings.allow_unauthenticated_network:
        return f"No authentication: ANYONE who can reach it is served, at the host names {hosts}."
    access_policy = (
        "No authentication, so only this machine (loopback) may connect. A proxy or tunnel on it"
        " that does not identify itself exposes the server to its clients."
    )
    if not is_loopback(host.strip("[]")):
        access_policy += " For others, set TRIOFLUX_JWT_SECRET or --allow-unauthenticated-network."
    return access_policy


def _tune_process() -> None:
    # Garbage collection pauses every stream, and streams create few reference cycles. So collect
    # the young generation in small batches, and the older generations rarely.
    gc.set_threshold(3000, 300, 100)
    if sys.platform != "win32":
        import fcntl
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        # macOS reports no hard limit, but may reject more than 10,240.
        target_limit = (
            max(soft_limit, 10_240) if hard_limit == resource.RLIM_INFINITY else hard_limit
        )
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (target_limit, hard_limit))
            # Once there are threads, Linux pauses the process for tens of milliseconds each time
            # that the file descriptor table doubles. So grow the table now.
            os.close(fcntl.fcntl(2, fcntl.F_DUPFD, min(target_limit, 16_384) - 1))
