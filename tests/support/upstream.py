"""A scripted model server on loopback. It speaks Chat Completions, /responses and /messages.

    gate = ThreadSafeEvent()
    async with open_model_server(["Hello", gate, " world"], HttpResponse(429)) as upstream:
        OpenAIModel("m", base_url=upstream.url) ...
        request = await upstream.wait_for_request(0)     # .json, .headers, .path
        await request.closed.wait()             # the client has closed the socket

Each request gets the next reply, and the last one repeats. A reply is a list of steps, a single
step, or a function from the `Request` to either. Sync tests use `open_threaded_model_server`.

Steps: text is one token, a number is a pause in seconds, a `ThreadSafeEvent` is awaited, and
bytes are sent as they are, instead of the default first and last events. `Think` is reasoning.
The other steps are the classes below.
"""

import contextlib
import itertools
import json
import socket
import threading
import zlib
from concurrent.futures import Future

import attrs
import h11
import trio

from trioflux.testing import Think

INPUT_TOKENS = 10


class ThreadSafeEvent:
    """An event that any thread may set or wait for."""

    def __init__(self):
        self._flag = threading.Event()
        self._waiters = []

    def set(self):
        self._flag.set()
        for token, event in self._waiters[:]:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(event.set)

    def is_set(self):
        return self._flag.is_set()

    async def wait(self):
        event = trio.Event()
        self._waiters.append((trio.lowlevel.current_trio_token(), event))
        if not self.is_set():
            await event.wait()

    def wait_sync(self, timeout=20):
        assert self._flag.wait(timeout), "timed out waiting for a signal"


@attrs.frozen
class Call:
    """A tool call. Arguments given as text are sent as they are."""

    name: str
    arguments: dict | str = attrs.Factory(dict)
    id: str | None = None


@attrs.frozen
class Finish:
    """The finish reason, as the API names it, instead of the default."""

    reason: str


@attrs.frozen
class Error:
    """An error event after the 200, and the end of the stream."""

    message: str = "overloaded"


@attrs.frozen
class Disconnect:
    """Close the connection here."""


@attrs.frozen
class Headers:
    """Send the 200 now. By default it is sent with the first output."""

    extra: dict = attrs.Factory(dict)
    gzip: bool = False


@attrs.frozen
class HttpResponse:
    """A whole response that is not a stream. Text becomes an error object's message."""

    status: int
    body: str | bytes | dict | list = "refused"
    headers: dict = attrs.Factory(dict)


@attrs.define
class Request:
    path: str
    headers: dict
    json: dict
    connection: int
    closed: ThreadSafeEvent
    """Set when the client closes the connection that carried this request."""
    response_finished: ThreadSafeEvent = attrs.Factory(ThreadSafeEvent)
    tokens_sent: int = 0


class Upstream:
    def __init__(self, replies):
        self.url = ""
        """The base URL, ending in /v1."""
        self.replies = list(replies) or [["Hello", " world"]]
        self.requests = []
        self.open_connections = 0
        self._arrivals = {}
        self._connection_ids = itertools.count()
        self._streams = set()

    async def wait_for_request(self, index=0):
        await self._get_arrival_event(index).wait()
        return self.requests[index]

    def wait_for_request_sync(self, index=0):
        self._get_arrival_event(index).wait_sync()
        return self.requests[index]

    async def close_connections(self):
        for stream in list(self._streams):
            await trio.aclose_forcefully(stream)

    def _get_arrival_event(self, index):
        return self._arrivals.setdefault(index, ThreadSafeEvent())

    async def _serve(self, stream):
        number, closed = next(self._connection_ids), ThreadSafeEvent()
        self.open_connections += 1
        self._streams.add(stream)
        try:
            async with trio.open_nursery() as nursery:
                while read := await _read_request(stream):
                    request = Request(*read, number, closed)
                    self.requests.append(request)
                    index = len(self.requests) - 1
                    reply = self.replies[min(index, len(self.replies) - 1)]
                    self._get_arrival_event(index).set()
                    nursery.start_soon(_send_reply, stream, request, reply)
                nursery.cancel_scope.cancel()
        finally:
            self.open_connections -= 1
            self._streams.remove(stream)
            closed.set()
            await trio.aclose_forcefully(stream)


@contextlib.asynccontextmanager
async def open_model_server(*replies, tls=None):
    """Serve in this Trio run. `tls` is an `ssl.SSLContext` with a certificate for localhost."""
    upstream = Upstream(replies)
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    port = listener.socket.getsockname()[1]
    upstream.url = f"https://localhost:{port}/v1" if tls else f"http://127.0.0.1:{port}/v1"
    if tls:
        listener = trio.SSLListener(listener, tls, https_compatible=True)
    failure = None
    async with trio.open_nursery() as nursery:
        await nursery.start(trio.serve_listeners, upstream._serve, [listener])
        try:
            yield upstream
        except BaseException as error:  # raised below, so that it is not put in a group
            failure = error
        nursery.cancel_scope.cancel()
    if failure:
        raise failure


@contextlib.contextmanager
def open_threaded_model_server(*replies, tls=None):
    started, finished = Future(), ThreadSafeEvent()

    async def main():
        async with open_model_server(*replies, tls=tls) as upstream:
            started.set_result(upstream)
            await finished.wait()

    thread = threading.Thread(target=trio.run, args=[main], daemon=True)
    thread.start()
    try:
        yield started.result(20)
    finally:
        finished.set()
        thread.join()


@contextlib.contextmanager
def reserve_closed_url():
    """A base URL on a port of our own at which nothing listens."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{sock.getsockname()[1]}/v1"


async def _read_request(stream):
    parser, body = h11.Connection(h11.SERVER), bytearray()
    while not isinstance(event := parser.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            try:
                data = await stream.receive_some()
            except (trio.BrokenResourceError, trio.ClosedResourceError):
                return None
            if not data:
                return None
            parser.receive_data(data)
        elif isinstance(event, h11.Request):
            head = event
        else:
            body += event.data
    headers = {name.decode(): value.decode() for name, value in head.headers}
    return head.target.decode(), headers, json.loads(body or "{}")


async def _send_reply(stream, request, reply):
    steps = reply(request) if callable(reply) else reply
    if isinstance(steps, str | bytes) or not hasattr(steps, "__iter__"):
        steps = [steps]
    with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
        await _Response(stream, request).run_steps(steps)
    request.response_finished.set()


class _Response:
    def __init__(self, stream, request):
        self.stream, self.request = stream, request
        self.api = _AnthropicEncoder() if "/messages" in request.path else _OpenAIEncoder()
        if "/responses" in request.path:
            self.api = _ResponsesEncoder()
        self.has_sent_headers = False
        self.compressor = None

    async def run_steps(self, steps):
        raw, finish = False, None
        for step in steps:
            match step:
                case ThreadSafeEvent():
                    await step.wait()
                case int() | float():
                    await trio.sleep(step)
                case Headers():
                    await self.send_headers(step)
                case HttpResponse():
                    return await self.send_http_response(step)
                case Disconnect():
                    return await trio.aclose_forcefully(self.stream)
                case Finish():
                    finish = step.reason
                case Error():
                    return await self.send(self.api.error(step.message), last=True)
                case bytes():
                    raw = True
                    await self.send(step)
                case _:
                    await self.send(self.api.output(step))
                    self.request.tokens_sent += 1
        await self.send(b"" if raw else self.api.end(finish, self.request.tokens_sent), last=True)

    async def send_headers(self, step):
        self.has_sent_headers = True
        headers = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
        if step.gzip:
            self.compressor = zlib.compressobj(wbits=31)
            headers["content-encoding"] = "gzip"
        await self.stream.send_all(_encode_head(200, headers | step.extra))

    async def send(self, data, last=False):
        if not self.has_sent_headers:
            await self.send_headers(Headers())
        if self.compressor:
            data = self.compressor.compress(data)
            data += self.compressor.flush(zlib.Z_FINISH if last else zlib.Z_SYNC_FLUSH)
        chunk = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
        await self.stream.send_all(chunk + b"0\r\n\r\n" * last)

    async def send_http_response(self, step):
        body = {"error": {"message": step.body}} if isinstance(step.body, str) else step.body
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"content-type": "application/json", "content-length": len(data)}
        await self.stream.send_all(_encode_head(step.status, headers | step.headers) + data)


def _encode_head(status, headers):
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} Scripted\r\n{lines}\r\n".encode()


def encode_event(data, name=None):
    """The bytes of one SSE event that carries JSON."""
    return (f"event: {name}\n" * bool(name) + f"data: {json.dumps(data)}\n\n").encode()


def encode_openai_chunk(finish=None, **delta):
    """The bytes of one event of OpenAI's stream."""
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return encode_event(
        {"id": "chatcmpl-1", "object": "chat.completion.chunk", "choices": [choice]}
    )


def encode_anthropic_event(type, **fields):
    """The bytes of one event of Anthropic's stream."""
    return encode_event({"type": type, **fields}, type)


_call_numbers = itertools.count(1)


def _split_call(call):
    text = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)
    return call.id or f"call_{next(_call_numbers)}", [text[:3], text[3:]]


class _OpenAIEncoder:
    calls = 0

    def output(self, step):
        if isinstance(step, str):
            return encode_openai_chunk(content=step)
        if isinstance(step, Think):
            return encode_openai_chunk(reasoning_content=step.text)
        id, fragments = _split_call(step)
        parts = [{"id": id, "type": "function", "function": {"name": step.name, "arguments": ""}}]
        parts += [{"function": {"arguments": fragment}} for fragment in fragments]
        self.calls += 1
        return b"".join(
            encode_openai_chunk(tool_calls=[{"index": self.calls - 1, **part}]) for part in parts
        )

    def error(self, message):
        return encode_event({"error": {"message": message}})

    def end(self, finish, tokens):
        usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": tokens}
        usage["total_tokens"] = INPUT_TOKENS + tokens
        last = encode_openai_chunk(finish or ("tool_calls" if self.calls else "stop"))
        return last + encode_event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n"


class _AnthropicEncoder:
    def __init__(self):
        self.index, self.open = -1, None
        usage = {"input_tokens": INPUT_TOKENS, "output_tokens": 1}
        self.start_event = encode_anthropic_event(
            "message_start", message={"role": "assistant", "usage": usage}
        )

    def output(self, step):
        if isinstance(step, str):
            return self.block(type="text", text="") + self.delta("text", text=step)
        if isinstance(step, Think):
            start = self.block(type="thinking", thinking="", signature="")
            return start + self.delta("thinking", thinking=step.text)
        id, fragments = _split_call(step)
        start = self.block(type="tool_use", id=id, name=step.name, input={})
        return start + b"".join(
            self.delta("input_json", partial_json=fragment) for fragment in fragments
        )

    def block(self, **block):
        if block == self.open:
            return b""
        before = self.close()
        self.index, self.open = self.index + 1, block
        return before + encode_anthropic_event(
            "content_block_start", index=self.index, content_block=block
        )

    def delta(self, kind, **fields):
        delta = {"type": f"{kind}_delta", **fields}
        return encode_anthropic_event("content_block_delta", index=self.index, delta=delta)

    def close(self):
        if not self.open:
            return self.start_event
        signed = self.delta("signature", signature="signed") * ("signature" in self.open)
        return signed + encode_anthropic_event("content_block_stop", index=self.index)

    def error(self, message):
        return encode_anthropic_event(
            "error", error={"type": "overloaded_error", "message": message}
        )

    def end(self, finish, tokens):
        has_tool_call = self.open and self.open["type"] == "tool_use"
        delta = {"stop_reason": finish or ("tool_use" if has_tool_call else "end_turn")}
        last = encode_anthropic_event("message_delta", delta=delta, usage={"output_tokens": tokens})
        return self.close() + last + encode_anthropic_event("message_stop")


def encode_responses_event(type, **fields):
    """The bytes of one event of the Responses API. `type` omits the prefix `response.`."""
    return encode_event({"type": f"response.{type}", **fields}, f"response.{type}")


class _ResponsesEncoder:
    def __init__(self):
        self.index, self.item = -1, None

    def output(self, step):
        if isinstance(step, str):
            start = self.open_item(type="message", id="msg_1", phase="final_answer")
            return start + self.encode_delta("output_text", step)
        if isinstance(step, Think):
            start = self.open_item(type="reasoning", id="rs_1", encrypted_content="encrypted")
            return start + self.encode_delta("reasoning_summary_text", step.text)
        id, fragments = _split_call(step)
        start = self.open_item(type="function_call", id=f"fc_{id}", call_id=id, name=step.name)
        return start + b"".join(
            self.encode_delta("function_call_arguments", fragment) for fragment in fragments
        )

    def open_item(self, **item):
        if item == self.item:
            return b""
        before = self.close_item()
        self.index, self.item = self.index + 1, item
        return before + self.encode_item("added")

    def close_item(self):
        return self.encode_item("done") if self.item else encode_responses_event("created")

    def encode_item(self, phase):
        return encode_responses_event(
            f"output_item.{phase}", output_index=self.index, item=self.item
        )

    def encode_delta(self, kind, text):
        return encode_responses_event(f"{kind}.delta", output_index=self.index, delta=text)

    def error(self, message):
        return encode_event({"type": "error", "code": None, "message": message}, "error")

    def end(self, finish, tokens):
        response = {"usage": {"input_tokens": INPUT_TOKENS, "output_tokens": tokens}}
        response["incomplete_details"] = finish and {"reason": finish}
        kind = "incomplete" if finish else "completed"
        return self.close_item() + encode_responses_event(kind, response=response)
