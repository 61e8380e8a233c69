"""The Python client for a trioflux server, with stream recovery, token refresh and stop."""

from trioflux.client.errors import (
    ConnectionLost,
    ErrorClassification,
    UnexpectedReply,
    classify_error,
)
from trioflux.client.files import RemoteFiles
from trioflux.client.history import HistoryFrame
from trioflux.client.sessions import Client, RemoteSession, open_client
from trioflux.client.stream import MALFORMED, Stream

__all__ = [
    "MALFORMED",
    "Client",
    "ConnectionLost",
    "ErrorClassification",
    "HistoryFrame",
    "RemoteFiles",
    "RemoteSession",
    "Stream",
    "UnexpectedReply",
    "classify_error",
    "open_client",
]
