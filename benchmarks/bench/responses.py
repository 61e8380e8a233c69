"""The bytes that a client received, with arrival times. They are parsed after the measurement."""

import asyncio
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from bench.model import TOKEN_PATTERN

Times = NDArray[np.float64]


class BenchmarkError(Exception):
    """The peer did not complete the case correctly, so the cell has no valid measurement."""


class Response:
    def __init__(self) -> None:
        self.status = 0
        self.chunks: list[bytes] = []
        self.times: list[float] = []
        self.start_marker = b"~"
        self.started = asyncio.Event()
        """Set when `start_marker` has arrived. By default it matches the first token."""
        self.ended = asyncio.Event()

    def append_chunk(self, chunk: bytes) -> None:
        self.chunks.append(chunk)
        self.times.append(monotonic())
        if self.start_marker and self.start_marker in chunk:
            self.start_marker = b""
            self.started.set()

    def end(self) -> None:
        self.started.set()
        self.ended.set()

    @property
    def body(self) -> bytes:
        return b"".join(self.chunks)

    def build_error(self, message: str) -> BenchmarkError:
        return BenchmarkError(
            f"{message} (status {self.status}, body ends with {self.body[-200:]!r})"
        )

    def get_arrival_time(self, marker: bytes) -> float | None:
        offset = self.body.rfind(marker)
        return None if offset < 0 else float(self._get_arrival_times([offset + len(marker)])[0])

    def verify_tokens(
        self, count: int | None = None, repeats_answer: bool = False
    ) -> tuple[Times, Times]:
        """Return each token's send time and arrival time.

        Raises BenchmarkError unless the indexes are `range(count)`. If `count` is None, any
        consecutive indexes from 0 are valid. With `repeats_answer`, the response ends with a
        copy of the whole text: that copy is verified, and arrival times are those of the first
        occurrences.
        """
        matches = list(TOKEN_PATTERN.finditer(self.body))
        expected_count = len(matches) if count is None else count
        indexes = [
            int(token[1]) for token in (matches[-expected_count:] if repeats_answer else matches)
        ]
        if indexes != list(range(expected_count)):
            raise self.build_error(
                f"tokens lost, repeated or reordered: got {len(matches)}, expected {expected_count}"
            )
        if repeats_answer:
            first_matches = {int(token[1]): token for token in reversed(matches)}
            matches = [first_matches[index] for index in indexes]
        send_times = np.array([int(token[2]) for token in matches]) / 1e6
        return send_times, self._get_arrival_times([token.end() for token in matches])

    def _get_arrival_times(self, offsets: list[int]) -> Times:
        end_offsets = np.cumsum([len(chunk) for chunk in self.chunks])
        return np.array(self.times)[np.searchsorted(end_offsets, offsets)]


async def wait_for_events(seconds: float, *events: asyncio.Event) -> bool:
    """Wait for all `events`. Return False if that takes longer than `seconds`."""
    try:
        async with asyncio.timeout(seconds):
            for event in events:
                await event.wait()
    except TimeoutError:
        return False
    return True
