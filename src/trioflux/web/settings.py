"""The service's options. Each is a keyword, a command option and a TRIOFLUX_* variable."""

from collections.abc import Sequence
from typing import Any

import attrs
import click

from trioflux.core.errors import ConfigError
from trioflux.core.limits import MIB, Limits, define_limit
from trioflux.stores import StoreSpec

ENV_PREFIX = "TRIOFLUX"


def _define_option(
    default: Any, help_text: str, metavar: str | None = None, **field_options: Any
) -> Any:
    return attrs.field(
        default=default, metadata={"help": help_text, "metavar": metavar}, **field_options
    )


def _parse_names(values: str | Sequence[str]) -> tuple[str, ...]:
    text = values if isinstance(values, str) else " ".join(values)
    return tuple(name.lower().rstrip("/") for name in text.replace(",", " ").split())


@attrs.frozen(kw_only=True)
class Settings:
    """The options of the HTTP service. Those of the runtime are in `Limits`."""

    store: StoreSpec = _define_option(
        "trioflux.db",
        "Where sessions are stored.",
        "memory|FILE|postgresql://…|redis://…",
        repr=False,
    )
    allow_forgetful_redis: bool = _define_option(
        False, "Use a Redis that could lose writes, so that a tool may run twice."
    )
    no_sqlite_sync: bool = _define_option(
        False, "Do not sync each SQLite commit: a power cut may lose frames and run a tool twice."
    )
    max_body_bytes: int = define_limit(10 * MIB, "The largest request body.")
    max_inflight_body_bytes: int = define_limit(
        256 * MIB, "Request bodies in flight in one process. One user may hold a quarter."
    )
    jwt_secret: str | None = _define_option(
        None, "Accept HS256 bearer tokens signed with this secret. Prefer the variable.", repr=False
    )
    jwks_url: str | None = _define_option(
        None, "Accept bearer tokens signed with this JWKS.", "URL"
    )
    jwt_issuer: str | None = _define_option(None, "The required iss claim of tokens.")
    jwt_audience: str | None = _define_option(
        None, "The required aud claim of tokens. If unset, a token must have none."
    )
    allow_origin: tuple[str, ...] = _define_option(
        (), "An origin that may call the service (CORS). Repeatable.", "URL", converter=_parse_names
    )
    allow_host: tuple[str, ...] = _define_option(
        (),
        "A host name to accept without authentication. Repeatable.",
        "NAME",
        converter=_parse_names,
    )
    allow_unauthenticated_network: bool = _define_option(
        False, "Serve other machines with no authentication: anyone can read and run sessions."
    )

    @allow_origin.validator
    def _check_origins(self, _: object, origins: tuple[str, ...]) -> None:
        for origin in origins:
            if origin != "*" and (origin.count("/") != 2 or "://" not in origin):
                raise ConfigError(f"allow_origin takes the form https://app.example, not {origin}")


def build_click_options() -> list[click.Parameter]:
    """Return a command-line option for each field of `Settings` and `Limits`."""
    return [
        click.Option(
            ["--" + field.name.replace("_", "-")],
            type=field.type if field.type in (int, float, bool) else str,
            is_flag=field.type is bool or None,
            multiple=field.default == (),
            default=field.default,
            show_default=bool(field.default),
            help=field.metadata["help"],
            metavar=field.metadata.get("metavar"),
        )
        for field in (*attrs.fields(Settings), *attrs.fields(Limits))
    ]


def read_options(overrides: dict[str, Any]) -> tuple[Settings, Limits]:
    """Return the settings and limits from `overrides`, then the environment, then the defaults.

    Raises:
        ConfigError: An option is unknown or invalid.
    """
    parameters = [option for option in build_click_options() if option.name not in overrides]
    command = click.Command(None, params=parameters)
    try:
        options = (
            command.make_context("trioflux", [], auto_envvar_prefix=ENV_PREFIX).params | overrides
        )
    except click.BadParameter as error:
        name = f"{ENV_PREFIX}_{error.param.name if error.param else ''}".upper()
        raise ConfigError(f"{name}: {error.message}") from None
    settings = Settings(**{field.name: options.pop(field.name) for field in attrs.fields(Settings)})
    if unknown := options.keys() - attrs.fields_dict(Limits).keys():
        raise ConfigError(f"there is no option {min(unknown)}")
    return settings, Limits(**options)
