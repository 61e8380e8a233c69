"""The mock model. It runs in the load generator's event loop, so both use the same clock."""

import asyncio
import json
import re
import socket
import ssl
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from time import monotonic
from typing import Any, cast

import attrs
import httptools

HOST = "127.0.0.1"
UNLIMITED_TOKENS = 9_999_999
# A token is a tilde, its index, and the microsecond at which it was sent.
TOKEN_PATTERN = re.compile(rb"~(\d{7})@(\d{14})")
_TOKEN_FORMAT = "~%07d@%014d"
_QUESTION_PATTERN = re.compile(rb"question (\d+)")
_RESPONSE_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
_BURST_WRITE_BYTES = 16384


@attrs.frozen
class ResponseScript:
    """The response that the model sends. `rate` is in tokens per second, and 0 is unlimited."""

    tokens: int = UNLIMITED_TOKENS
    rate: int = 50
    padding: int = 0
    silent: bool = False


@attrs.define
class ModelCall:
    """The state of one model call, as observed by the mock model."""

    index: int
    script: ResponseScript
    requested: asyncio.Event = attrs.Factory(asyncio.Event)
    closed: asyncio.Event = attrs.Factory(asyncio.Event)
    closed_at: float | None = None
    request_bytes: int = 0
    sent_count: int = 0

    def finish(self) -> None:
        """End an unlimited response after its next token."""
        self.script = attrs.evolve(self.script, tokens=self.sent_count + 1)


def _encode_chunk(event: str) -> bytes:
    filled = event.replace(_TOKEN_FORMAT, _TOKEN_FORMAT % (0, 0))
    return b"%x\r\n%b\r\n" % (len(filled), event.encode())


@cache
def _build_openai_templates(padding: int, tokens: int) -> tuple[bytes, bytes, bytes]:
    """Return the response prefix, the template of one token event, and the response suffix."""

    def encode_event(
        delta: dict[str, str] | None, finish: str | None = None, **extra_fields: Any
    ) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        fields = {
            "id": "chatcmpl-B9MHDbslfkBeAs8l",
            "object": "chat.completion.chunk",
            "created": 1790000000,
            "model": "mock",
            "system_fingerprint": "fp_44709d6f",
            "choices": [] if delta is None else [choice],
        }
        return _encode_chunk(
            f"data: {json.dumps(fields | extra_fields, separators=(',', ':'))}\n\n"
        )

    usage = {"prompt_tokens": 9, "completion_tokens": tokens, "total_tokens": tokens + 9}
    return (
        encode_event({"role": "assistant", "content": ""}),
        encode_event({"content": _TOKEN_FORMAT + "x" * padding}),
        encode_event({}, "stop")
        + encode_event(None, usage=usage)
        + _encode_chunk("data: [DONE]\n\n"),
    )


@cache
def _build_anthropic_templates(padding: int, tokens: int) -> tuple[bytes, bytes, bytes]:
    def encode_event(kind: str, **fields: Any) -> bytes:
        data = json.dumps({"type": kind, **fields}, separators=(",", ":"))
        return _encode_chunk(f"event: {kind}\ndata: {data}\n\n")

    usage = {"input_tokens": 9, "output_tokens": tokens}
    message = {"id": "msg_1", "role": "assistant", "model": "mock", "content": [], "usage": usage}
    delta = {"type": "text_delta", "text": _TOKEN_FORMAT + "x" * padding}
    return (
        encode_event("message_start", message=message)
        + encode_event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        encode_event("content_block_delta", index=0, delta=delta),
        encode_event("content_block_stop", index=0)
        + encode_event("message_delta", delta={"stop_reason": "end_turn"}, usage=usage)
        + encode_event("message_stop"),
    )


class MockModel:
    """Responds to "question N" with script N. A timer wheel schedules rate-limited tokens."""

    def __init__(self) -> None:
        self.model_calls: list[ModelCall] = []
        self.send_lags: list[float] = []
        """The lag of each timer wheel tick that sent tokens, in seconds."""
        self.timer_wheel: defaultdict[int, list[_ModelConnection]] = defaultdict(list)
        self.tick = int(monotonic() * 1000)

    def register_call(self, script: ResponseScript) -> ModelCall:
        self.model_calls.append(model_call := ModelCall(len(self.model_calls), script))
        return model_call

    @contextmanager
    def open_listener(self, tls: ssl.SSLContext | None = None) -> Iterator[int]:
        """Listen on loopback and yield the port.

        uvloop's own server accepts one connection per loop iteration, which delays first
        tokens.
        """
        loop = asyncio.get_running_loop()
        pending_connections: set[asyncio.Task[Any]] = set()

        def on_connected(task: asyncio.Task[Any]) -> None:
            pending_connections.remove(task)
            if not task.cancelled():
                task.exception()  # a stop can abort the TLS handshake

        def accept_all() -> None:
            with suppress(BlockingIOError):
                while True:
                    accepted, _ = listener.accept()
                    connect = loop.connect_accepted_socket(
                        lambda: _ModelConnection(self), accepted, ssl=tls
                    )
                    pending_connections.add(task := loop.create_task(connect))
                    task.add_done_callback(on_connected)

        with socket.create_server((HOST, 0), backlog=4096) as listener:
            listener.setblocking(False)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            loop.add_reader(listener, accept_all)
            try:
                yield listener.getsockname()[1]
            finally:
                loop.remove_reader(listener)

    def advance_timer_wheel(self) -> None:
        now = monotonic()
        while self.tick < int(now * 1000):
            self.tick += 1
            if connections := self.timer_wheel.pop(self.tick, None):
                self.send_lags.append(now - self.tick / 1000)
                for connection in connections:
                    connection.send_token()
        asyncio.get_running_loop().call_later(0.001, self.advance_timer_wheel)


class _ModelConnection(asyncio.Protocol):
    """One keep-alive connection to the mock model."""

    def __init__(self, model: MockModel) -> None:
        self._model = model
        self._request: list[bytes] = []
        self.on_url = self.on_body = self._request.append
        self._parser = httptools.HttpRequestParser(self)
        self._model_call: ModelCall | None = None
        self._writing_paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        request = b"".join(self._request)
        self._request.clear()
        # The last match is the new message. An --agent may send a prompt with no match.
        indexes = _QUESTION_PATTERN.findall(request)
        model_call = (
            self._model.model_calls[int(indexes[-1])]
            if indexes
            else self._model.register_call(ResponseScript())
        )
        self._model_call, script = model_call, model_call.script
        build_templates = (
            _build_anthropic_templates
            if request.startswith(b"/v1/messages")
            else _build_openai_templates
        )
        prefix, self._template, self._suffix = build_templates(script.padding, script.tokens)
        self._transport.write(_RESPONSE_HEAD + prefix)
        model_call.request_bytes, model_call.sent_count = len(request), 0
        model_call.requested.set()
        if not script.rate:
            self._send_burst()
        elif not script.silent:
            self._interval_ms = 1000 // script.rate
            self.send_token()

    def send_token(self) -> None:
        if (model_call := self._model_call) is None or self._transport.is_closing():
            return
        self._transport.write(self._template % (model_call.sent_count, monotonic() * 1e6))
        model_call.sent_count += 1
        if model_call.sent_count < model_call.script.tokens:
            self._model.timer_wheel[self._model.tick + self._interval_ms].append(self)
        else:
            self._finish()

    def _send_burst(self) -> None:
        if (
            (model_call := self._model_call) is None
            or self._writing_paused
            or self._transport.is_closing()
        ):
            return
        first_index, now = model_call.sent_count, monotonic() * 1e6
        batch_size = _BURST_WRITE_BYTES // len(self._template) + 1
        model_call.sent_count = min(first_index + batch_size, model_call.script.tokens)
        tokens = [
            self._template % (index, now) for index in range(first_index, model_call.sent_count)
        ]
        self._transport.write(b"".join(tokens))
        if model_call.sent_count < model_call.script.tokens:
            asyncio.get_running_loop().call_soon(self._send_burst)
        else:
            self._finish()

    def _finish(self) -> None:
        self._transport.write(self._suffix + b"0\r\n\r\n")
        self._model_call = None

    def pause_writing(self) -> None:
        self._writing_paused = True

    def resume_writing(self) -> None:
        self._writing_paused = False
        if self._model_call and not self._model_call.script.rate:
            self._send_burst()

    def eof_received(self) -> None:
        if self._model_call is not None:
            self._model_call.closed_at = monotonic()
            self._model_call.closed.set()
            self._model_call = None

    def connection_lost(self, exc: Exception | None) -> None:
        self.eof_received()
