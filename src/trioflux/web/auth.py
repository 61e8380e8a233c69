"""Authentication by bearer tokens, verified with a shared secret or a JWKS."""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from math import inf
from typing import Any

import httpx
import jwt
import trio
from quart import Request

from trioflux.core.errors import ConfigError, Unauthorized, Unavailable
from trioflux.core.identity import User
from trioflux.web.settings import Settings

Authenticate = Callable[[Request], Awaitable[User | str | None] | User | str | None]

_MIN_SECRET_BYTES = 32
_PUBLIC_KEY_ALGORITHMS = [f"{a}S{bits}" for a in "RPE" for bits in (256, 384, 512)] + ["EdDSA"]
_KEY_CACHE_SECONDS = 300
# A token with an unknown key id triggers a fetch, at most once per this interval.
_MIN_FETCH_INTERVAL_SECONDS = 5
# An issuer's clock may be ahead of this server's by this much.
_CLOCK_SKEW_SECONDS = 60

logger = logging.getLogger("trioflux")


def choose_authenticator(settings: Settings, custom: Authenticate | None) -> Authenticate | None:
    """Return the JWT authenticator that `settings` configures, or else `custom`.

    Raises:
        ConfigError: The authentication options conflict or are incomplete.
    """
    if sum(option is not None for option in (custom, settings.jwt_secret, settings.jwks_url)) > 1:
        raise ConfigError("give only one of jwt_secret, jwks_url and authenticate")
    if settings.jwt_secret is not None or settings.jwks_url is not None:
        return _BearerAuthenticator(settings).authenticate
    if settings.jwt_issuer or settings.jwt_audience:
        raise ConfigError("jwt_issuer and jwt_audience need jwt_secret or jwks_url")
    return custom


def get_bearer_token(request: Request) -> str | None:
    """Return the bearer token in the Authorization header of `request`, or None."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() or None if scheme.lower() == "bearer" else None


def mint_token(settings: Settings, user: str, seconds: float, scopes: Sequence[str] = ()) -> str:
    """Return an HS256 token for `user` that grants `scopes` and expires after `seconds`.

    Raises `ConfigError` if `settings` has no usable `jwt_secret`.
    """
    if settings.jwt_secret is None:
        raise ConfigError("set TRIOFLUX_JWT_SECRET to the server's secret")
    claims = {
        "sub": user,
        "exp": int(time.time() + seconds),
        "scope": " ".join(scopes) or None,
        "iss": settings.jwt_issuer,
        "aud": settings.jwt_audience,
    }
    present_claims = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(present_claims, _load_secret(settings.jwt_secret), "HS256")


def _load_secret(secret: str) -> jwt.Key:
    if len(secret.encode()) < _MIN_SECRET_BYTES:
        raise ConfigError(
            f"the JWT secret must have at least {_MIN_SECRET_BYTES} bytes:"
            " `openssl rand -hex 32` generates one"
        )
    try:
        return jwt.Key.load(secret, "HS256")
    except jwt.InvalidKeyError as error:
        raise ConfigError(f"the JWT secret cannot be used: {error}") from None


class _BearerAuthenticator:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._keys: jwt.Key | _KeySet
        if settings.jwks_url is None:
            self._keys = _load_secret(settings.jwt_secret or "")
        elif not settings.jwt_issuer:
            raise ConfigError("jwks_url needs jwt_issuer")
        elif not settings.jwks_url.lower().startswith(("https://", "http://")):
            raise ConfigError("jwks_url must be an http(s) URL")
        else:
            self._keys = _KeySet(settings.jwks_url)

    async def authenticate(self, request: Request) -> User:
        if not (token := get_bearer_token(request)):
            raise Unauthorized("send a token in the header Authorization: Bearer …")
        try:
            claims = await self._verify_token(token)
        except (jwt.PyJWTError, RecursionError) as error:
            raise Unauthorized(f"the token is invalid: {error}") from None
        return User(str(claims["sub"]), claims)

    async def _verify_token(self, token: str) -> dict[str, Any]:
        if isinstance(self._keys, jwt.Key):
            return self._decode_token(token, self._keys, ["HS256"])
        key_id = jwt.get_unverified_header(token).get("kid")
        key = await self._keys.find_key(key_id)
        try:
            return self._decode_token(token, key, _PUBLIC_KEY_ALGORITHMS)
        except jwt.InvalidSignatureError:
            if key_id and key.key_id:
                raise
        # Without key ids, a wrong signature is the only sign that the key was rotated.
        await self._keys.refresh_keys()
        return self._decode_token(token, await self._keys.find_key(key_id), _PUBLIC_KEY_ALGORITHMS)

    def _decode_token(
        self, token: str, key: jwt.Key | jwt.PyJWK, algorithms: list[str]
    ) -> dict[str, Any]:
        claims = jwt.decode(
            token,
            key,
            algorithms,
            {"require": ["sub", "exp"]},
            audience=self._settings.jwt_audience,
            issuer=self._settings.jwt_issuer,
            leeway=_CLOCK_SKEW_SECONDS,
        )
        if float(claims["exp"]) <= time.time():  # the leeway applies only to iat and nbf
            raise jwt.ExpiredSignatureError("Signature has expired")
        return claims


class _KeySet:
    def __init__(self, url: str) -> None:
        self._url = url
        self._ssl_context = httpx.create_ssl_context()
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._only_key: jwt.PyJWK | None = None
        self._fetched_at = -inf
        self._lock = trio.Lock()

    async def find_key(self, key_id: str | None) -> jwt.PyJWK:
        # While one request refreshes the keys, the others use the cached keys.
        if not self._get_cached_key(key_id) or (
            self._get_age_seconds() > _KEY_CACHE_SECONDS and not self._lock.locked()
        ):
            await self.refresh_keys()
        if not self._keys:
            raise Unavailable("the signing keys could not be fetched from jwks_url")
        if key := self._get_cached_key(key_id):
            return key
        if key_id is None:
            raise jwt.InvalidTokenError("it has no kid, and jwks_url has several signing keys")
        raise jwt.InvalidTokenError("it is signed with an unknown key")

    async def refresh_keys(self) -> None:
        async with self._lock:
            if self._get_age_seconds() > _MIN_FETCH_INTERVAL_SECONDS:
                await self._fetch_keys()

    def _get_cached_key(self, key_id: str | None) -> jwt.PyJWK | None:
        if self._only_key and None in (key_id, self._only_key.key_id):
            return self._only_key
        return self._keys.get(key_id)

    def _get_age_seconds(self) -> float:
        return trio.current_time() - self._fetched_at

    async def _refuse_downgrade(self, request: httpx.Request) -> None:
        if self._url.lower().startswith("https:") and request.url.scheme != "https":
            raise ValueError(f"jwks_url redirects from HTTPS to {request.url}")

    async def _fetch_keys(self) -> None:
        try:
            async with httpx.AsyncClient(
                verify=self._ssl_context,
                follow_redirects=True,
                event_hooks={"request": [self._refuse_downgrade]},
            ) as client:
                response = (await client.get(self._url)).raise_for_status()
            key_set = jwt.PyJWKSet.from_dict(response.json())
            keys = [key for key in key_set.keys if key.public_key_use != "enc"]
            self._only_key = keys[0] if len(keys) == 1 else None
            self._keys = {key.key_id: key for key in keys}
        except (httpx.HTTPError, jwt.PyJWTError, ValueError, AttributeError) as error:
            logger.error("could not fetch the keys at jwks_url: %r", error)
        self._fetched_at = trio.current_time()
