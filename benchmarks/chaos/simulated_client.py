"""A client of one session. It retries after every failure, and does not deduplicate frames."""

import math
import random
import sys
from collections import Counter
from contextlib import suppress
from typing import Any

import attrs
import httpx
import trio

from chaos.audit import TurnObservation
from chaos.cluster import STALL_SECONDS
from support.http_client import parse_frames
from trioflux import Frame

_KIND_WEIGHTS = {"text": 10, "tool": 4, "approval": 3, "hang": 2}
# Enough to fill the socket buffers on both sides of nginx.
_LARGE_TURN = {"tokens": 600, "size": 20_000}
_RETRY_SECONDS = 0.1


@attrs.define
class SimulatedClient:
    client: httpx.AsyncClient
    counters: Counter[str]
    name: str
    rng: random.Random
    path: str = ""
    cursor: int = 0
    turns: list[TurnObservation] = attrs.Factory(list)

    async def create_session(self) -> str:
        id = (await self.request("POST", "/sessions")).json()["id"]
        self.path = f"/sessions/{id}"
        return id

    async def run_turn(self, *, is_large: bool) -> None:
        rng, id = self.rng, f"{self.name}-{len(self.turns)}"
        (kind,) = rng.choices(list(_KIND_WEIGHTS), list(_KIND_WEIGHTS.values()))
        turn = (
            TurnObservation(id, "large", **_LARGE_TURN)
            if is_large
            else TurnObservation(id, kind, rng.randrange(30))
        )
        last_frame = self.turns[-1].received_frames[0][-1] if self.turns else None
        if last_frame and last_frame.type == "interrupt" and not is_large:
            turn = TurnObservation(last_frame.payload["interrupt_id"], "decision")
            route, body = "resume", {"interrupt_id": turn.id, "decision": "approve"}
        else:
            content = f"{turn.kind} {turn.tokens} {turn.size}"
            if_busy = rng.choice(["reject", "replace", "queue"])
            route, body = "stream", {"content": content, "turn_id": id, "if_busy": if_busy}
        self.turns.append(turn)
        turn.stopped = turn.kind == "hang" or (rng.random() < 0.05 and not is_large)
        send_count = 2 if rng.random() < 0.2 else 1
        self.counters["duplicate sends"] += send_count - 1
        async with trio.open_nursery() as nursery:
            for _ in range(send_count):
                nursery.start_soon(self._read_turn, turn, route, body, random.Random(rng.random()))
            if turn.stopped:
                nursery.start_soon(self._stop_turn, turn, rng.choice([0, rng.random() / 3]))
        self.cursor = int(turn.received_frames[0][-1].event_id or 0)

    async def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        while True:
            with suppress(httpx.TransportError):
                response = await self.client.request(method, path, **options)
                # A retried DELETE returns 404 if the first attempt succeeded.
                if response.is_success or (method, response.status_code) == ("DELETE", 404):
                    return response
                await self._record_error_response(response)
            await trio.sleep(_RETRY_SECONDS)

    async def _stop_turn(self, turn: TurnObservation, delay: float) -> None:
        await trio.sleep(delay)
        await self.request("POST", f"{self.path}/stop", json={"turn_id": turn.id})
        self.counters["stops"] += 1

    async def _read_turn(
        self, turn: TurnObservation, route: str, body: dict, rng: random.Random
    ) -> None:
        received: list[Frame] = []
        turn.received_frames.append(received)
        should_stall = turn.kind == "large"
        while not (received and received[-1].is_terminal):
            cursor = {"Last-Event-ID": str(received[-1].event_id if received else self.cursor)}
            if received and rng.random() < 0.7:
                request = self.client.stream("GET", f"{self.path}/stream", headers=cursor)
            else:
                path = f"{self.path}/{route}"
                request = self.client.stream("POST", path, headers=cursor, json=body)
            remaining_bytes = (
                rng.randrange(1500) if rng.random() < 0.3 and not should_stall else math.inf
            )
            failure_kind = "connection errors and timeouts"
            try:
                async with request as response:
                    if response.status_code != 200:
                        await self._record_error_response(response)
                        await trio.sleep(_RETRY_SECONDS)
                        continue
                    if should_stall:
                        should_stall, failure_kind = False, "stalled readers disconnected"
                        self.counters["stalled readers"] += 1
                        await trio.sleep(2 * STALL_SECONDS)
                    await self._receive_frames(response, received, remaining_bytes)
            except httpx.TransportError:
                self.counters[failure_kind] += 1
                await trio.sleep(_RETRY_SECONDS)

    async def _receive_frames(
        self, response: httpx.Response, received: list[Frame], remaining_bytes: float
    ) -> None:
        buffer = b""
        async for chunk in response.aiter_raw():
            remaining_bytes -= len(chunk)
            buffer += chunk[: int(remaining_bytes)] if remaining_bytes < 0 else chunk
            for frame in parse_frames(buffer):
                if frame.event_id:
                    received.append(frame)
                else:  # the stored terminal frame follows after a reconnect
                    self.counters["terminal frames without an id"] += 1
            buffer = buffer.rpartition(b"\n\n")[2]
            if remaining_bytes < 0:
                self.counters["client disconnects"] += 1
                return

    async def _record_error_response(self, response: httpx.Response) -> None:
        if response.status_code in (502, 503, 504):
            self.counters["responses with status 502, 503 or 504"] += 1
        else:
            self.counters["unexpected responses"] += 1
            print(self.name, response.request, response, await response.aread(), file=sys.stderr)
