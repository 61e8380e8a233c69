"""Prevents an OpenAI SDK's automatic retry from running a request's tools a second time.

The SDKs send no idempotency key, only an attempt number. So a request that calls a tool writes its
digest to the store, where every node can read it.
"""

import hashlib
from contextlib import suppress
from typing import Any

import trio

from trioflux.core.encoding import encode_json
from trioflux.core.errors import Conflict, StoreError
from trioflux.runtime.runtime import Runtime
from trioflux.web.internal_records import InternalRecords

RETRY_COUNT_HEADER = "X-Stainless-Retry-Count"

_NAMESPACE = "retry"
# An SDK waits 10 minutes for a reply by default, and only then retries.
_RETRY_WINDOW_SECONDS = 900
_SWEEP_INTERVAL_SECONDS = 300
_WRITE_TIMEOUT_SECONDS = 5


class RetryGuard:
    """Tracks one request, identified by its `user` and the JSON-encodable `request`."""

    def __init__(self, runtime: Runtime, user: str | None, request: Any) -> None:
        self._records = InternalRecords(runtime.store, _NAMESPACE)
        self._max_age_seconds = _get_max_age_seconds(runtime)
        self._key = hashlib.sha256(encode_json([_NAMESPACE, user, request])).hexdigest()
        self._is_recorded = False

    async def require_no_tool_call(self) -> None:
        """Raise `Conflict` if an earlier attempt of the request called a tool."""
        if await self._records.get(self._key, self._max_age_seconds) is not None:
            raise Conflict(
                "an earlier attempt of this request called a tool, so its retry is refused"
            )

    async def record_tool_call(self) -> None:
        """Record that this attempt called a tool, even if the client has just disconnected."""
        if not self._is_recorded:
            with trio.move_on_after(_WRITE_TIMEOUT_SECONDS, shield=True), suppress(StoreError):
                await self._records.put(self._key)
                self._is_recorded = True


async def sweep_retry_records(runtime: Runtime) -> None:
    """Periodically delete the expired records in the store of `runtime`. Never returns."""
    records = InternalRecords(runtime.store, _NAMESPACE)
    while True:
        await trio.sleep(_SWEEP_INTERVAL_SECONDS)
        with suppress(StoreError):
            await records.delete_expired(_get_max_age_seconds(runtime))


def _get_max_age_seconds(runtime: Runtime) -> float:
    return runtime.limits.max_wall_seconds + _RETRY_WINDOW_SECONDS
