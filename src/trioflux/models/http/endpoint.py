"""A model's validated URL, headers, credentials and proxy."""

import os
import re
from base64 import b64encode
from collections.abc import Mapping
from ipaddress import ip_address
from urllib.request import getproxies, proxy_bypass

import httpx

from trioflux.core.errors import ConfigError
from trioflux.models.error_classification import ErrorClassifier

KEY_VARIABLE = "TRIOFLUX_MODEL_KEY"
_KEY_VARIABLE_BY_HOST = {
    "api.openai.com": "OPENAI_API_KEY",
    "api.deepseek.com": "DEEPSEEK_API_KEY",
    "api.anthropic.com": "ANTHROPIC_API_KEY",
}
_SECRET_NAME_PATTERN = r"(?i)auth|key|token|secret|cookie|password|sig"
# Redacting shorter strings would corrupt error messages.
_MIN_SECRET_LENGTH = 4


class Endpoint:
    """The destination of a model's requests.

    Args:
        model: The model's name, for error messages.
        base_url: The API's base URL.
        path: The path to append to `base_url`.
        api_key: The API key, or None to read it from the environment.
        key_header: The name of the key's header, and the prefix of its value.
        headers: Additional headers.

    Raises:
        ConfigError: `base_url`, the key or a header is invalid.
    """

    def __init__(
        self,
        model: str,
        base_url: str,
        path: str,
        api_key: str | None,
        key_header: tuple[str, str],
        headers: Mapping[str, str],
    ) -> None:
        url = _build_endpoint_url(base_url, path)
        provider_variable = _KEY_VARIABLE_BY_HOST.get(url.host) if url.scheme == "https" else None
        variables = [name for name in (KEY_VARIABLE, provider_variable) if name]
        key_source = "the api_key argument"
        if api_key is None:
            key_source = next((name for name in variables if os.environ.get(name, "").strip()), "")
            api_key = os.environ[key_source] if key_source else ""
        api_key = api_key.strip()

        fields = {
            "host": url.netloc.decode(),
            "user-agent": "trioflux",
            "content-type": "application/json",
            "accept": "text/event-stream",
            "accept-encoding": "identity",  # compression makes proxies hold tokens back
        }
        if url.userinfo:
            credentials = b64encode(f"{url.username}:{url.password}".encode()).decode()
            fields["authorization"] = f"Basic {credentials}"
        if api_key:
            fields[key_header[0]] = key_header[1] + api_key
        fields |= {name.lower().strip(): value.strip() for name, value in headers.items()}
        for name, value in fields.items():
            if not (
                re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) and _is_printable_ascii(value)
            ):
                subject = (
                    "the model's key" if name == key_header[0] else f"the header {name[:40]!r}"
                )
                raise ConfigError(f"{subject} contains a character that is invalid in HTTP")
        if framing_headers := fields.keys() & {"content-length", "transfer-encoding"}:
            raise ConfigError(f"the header {framing_headers.pop()!r} cannot be set")

        named_values = [*fields.items(), *url.params.multi_items()]
        secret_values = [
            value for name, value in named_values if re.search(_SECRET_NAME_PATTERN, name)
        ]
        secrets = {api_key, url.password, *(value.rpartition(" ")[2] for value in secret_values)}
        missing_key_hint = f"set {' or '.join(variables)}"

        self.url = url.copy_with(userinfo=b"")
        self.headers = httpx.Headers(fields)
        self.proxy = _get_proxy_url(url)
        self.missing_key = (
            f"{url.host} needs a key: {missing_key_hint}"
            if provider_variable and not secret_values
            else ""
        )
        """An error message if the provider requires an API key and none is set, or else empty."""
        invalid_key_hint = f"check {key_source}" if api_key else "check its header"
        self.classifier = ErrorClassifier(
            model,
            str(self.url.copy_with(query=None)),
            invalid_key_hint if secret_values else f"none was sent, so {missing_key_hint}",
            tuple(
                sorted((s for s in secrets if len(s) >= _MIN_SECRET_LENGTH), key=len, reverse=True)
            ),
        )


def _is_printable_ascii(value: str) -> bool:
    return value.isascii() and value.isprintable()


def _build_endpoint_url(base_url: str, path: str) -> httpx.URL:
    try:
        url = httpx.URL(base_url.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        # The URL is not quoted, as it may hold a password.
        raise ConfigError(
            "the model's base URL must look like http://HOST:PORT/v1 or https://HOST/v1"
        )
    return url.copy_with(path=url.path.rstrip("/").removesuffix(path) + path, fragment=None)


def _get_proxy_url(url: httpx.URL) -> str | None:
    """Return the proxy for `url` from HTTPS_PROXY and related variables; None for loopback."""
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or _is_loopback(url.host) or proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
