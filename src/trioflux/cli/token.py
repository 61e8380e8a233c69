"""`trioflux token`."""

import click

from trioflux.web.auth import mint_token
from trioflux.web.settings import ENV_PREFIX, Settings


@click.command(context_settings={"auto_envvar_prefix": ENV_PREFIX})
@click.argument("user")
@click.option("--hours", type=float, default=24, show_default=True, help="How long it is valid.")
@click.option("--scope", multiple=True, help="A scope to grant, such as metrics. Repeatable.")
@click.option("--jwt-secret", help="The server's secret. Prefer TRIOFLUX_JWT_SECRET.")
@click.option("--jwt-issuer", help="The issuer, if the server requires one.")
@click.option("--jwt-audience", help="The audience, if the server requires one.")
def token(
    user: str,
    hours: float,
    scope: tuple[str, ...],
    jwt_secret: str | None,
    jwt_issuer: str | None,
    jwt_audience: str | None,
) -> None:
    """Print a bearer token for USER, for development and testing."""
    settings = Settings(jwt_secret=jwt_secret, jwt_issuer=jwt_issuer, jwt_audience=jwt_audience)
    click.echo(mint_token(settings, user, hours * 3600, scope))
