"""The address of an MCP server: a URL with headers, or a command with environment variables."""

import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

import attrs

from trioflux.core.errors import ConfigError

# The start of `C:\tools`, `\\host\share` or `.\tools`, in which a backslash is not an escape.
_WINDOWS_PATH_PATTERN = re.compile(r"""(^|[\s"'=])([A-Za-z]:\\|(\\|\.\.?)\\\w)""")


# Any other field of an address may contain a secret, so messages include only `label`.
@attrs.frozen(repr=False)
class HttpAddress:
    label: str
    url: str
    headers: dict[str, str]


@attrs.frozen(repr=False)
class StdioAddress:
    label: str
    command: list[str]
    env: dict[str, str]


def parse_address(
    address: str | Sequence[str], headers: Mapping[str, str], env: Mapping[str, str]
) -> HttpAddress | StdioAddress:
    """Parse `URL 'Name: value'…` or `NAME=value… COMMAND ARGUMENT…`, with shell quoting.

    `headers` are added to a URL, and `env` to a command. Raises `ConfigError` on invalid input.
    """
    try:
        words = _split_words(address) if isinstance(address, str) else list(map(str, address))
        if words and re.match(r"https?://", words[0], re.IGNORECASE):
            if env:
                raise ValueError("env is for a command, and a URL takes headers")
            return _parse_http_address(words[0], words[1:], dict(headers))
        if headers:
            raise ValueError("headers are for a URL, and a command takes env")
        return _parse_stdio_address(words, dict(env))
    except ValueError as error:
        raise ConfigError(f"cannot parse an MCP server's URL or command: {error}") from None


def _split_words(address: str) -> list[str]:
    lexer = shlex.shlex(address, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32" or _WINDOWS_PATH_PATTERN.search(address):
        lexer.escape = ""
    return list(lexer)


def _parse_http_address(url: str, words: list[str], headers: dict[str, str]) -> HttpAddress:
    for word in words:
        name, colon, value = word.partition(":")
        if not colon or not value.strip():
            raise ValueError("each word after a URL is a quoted header, such as 'Name: value'")
        headers[name.strip()] = value.strip()
    if not all(text.isascii() and text.isprintable() for pair in headers.items() for text in pair):
        raise ValueError("a header must be one line of ASCII")
    return HttpAddress(urlsplit(url).netloc.rpartition("@")[2], url, headers)


def _parse_stdio_address(words: list[str], env: dict[str, str]) -> StdioAddress:
    while words and (variable := re.fullmatch(r"(\w+)=(.*)", words[0], re.DOTALL)):
        env[variable[1]] = variable[2]
        del words[0]
    if not words:
        raise ValueError("it is empty")
    return StdioAddress(words[0], words, env)
