"""`trioflux chat`."""

import io
import json
import sys
from pathlib import Path
from typing import Any

import click

from trioflux.core.errors import TriofluxError


@click.command()
@click.argument("url", default="http://127.0.0.1:8000", envvar="TRIOFLUX_URL")
@click.option(
    "--token",
    envvar="TRIOFLUX_TOKEN",
    show_envvar=True,
    help="A bearer token. If the server requires one, the default is to prompt for it.",
)
@click.option(
    "--session",
    metavar="ID",
    envvar="TRIOFLUX_SESSION",
    show_envvar=True,
    help="Continue this session instead of creating one.",
)
@click.option(
    "--attach",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Upload this file, and send it with the first message. It may be repeated.",
)
@click.option(
    "--context",
    metavar="JSON",
    type=json.loads,
    help="Send this with each message, as the agent's turn.context.",
)
def chat(
    url: str, token: str | None, session: str | None, attach: tuple[Path, ...], context: Any
) -> None:
    """Chat with the server at URL (http://127.0.0.1:8000). Ctrl-C stops an answer."""
    from trioflux.client.terminal import TerminalChat

    # Replace undecodable input, and characters that the output encoding cannot represent.
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        sys.exit(TerminalChat(url, token, session, attach, context).run())
    except TriofluxError as error:
        raise click.ClickException(error.message) from None
