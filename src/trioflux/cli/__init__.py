"""The `trioflux` command."""

from typing import Any

import click

from trioflux.cli.chat import chat
from trioflux.cli.serve import serve
from trioflux.cli.store import store
from trioflux.cli.token import token
from trioflux.core.errors import ConfigError


class _CommandGroup(click.Group):
    """Reports a `ConfigError` as one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            raise click.ClickException(error.message) from None


@click.group(cls=_CommandGroup, commands=[serve, chat, store, token])
@click.version_option(package_name="trioflux")
def main() -> None:
    """Stream AI-agent sessions over Server-Sent Events."""
