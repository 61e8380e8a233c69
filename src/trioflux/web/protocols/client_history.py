"""The history that a client sends with each request."""

from collections.abc import Sequence
from typing import Literal

import attrs


@attrs.frozen
class ClientFile:
    """A file part. `url` should be a data URL, or the URL or id of an uploaded file."""

    url: str
    media_type: str = ""
    name: str = ""


@attrs.frozen
class ClientMessage:
    """A client's text and files, so that it cannot supply a system prompt or a tool result."""

    role: Literal["user", "assistant"]
    id: str
    text: str
    files: Sequence[ClientFile] = ()


def get_trailing_user_message(messages: Sequence[ClientMessage]) -> ClientMessage | None:
    """Return the last of `messages` if its role is `user`, or else None."""
    return messages[-1] if messages and messages[-1].role == "user" else None
