"""OpenAI's chat completions: encodes responses."""

from collections.abc import Collection

from trioflux.core.encoding import encode_json
from trioflux.core.errors import ENDING_STATUS
from trioflux.core.frames import CONTENT, INTERRUPT, REASONING, TOOL_CALL, TOOL_RESULT, Frame
from trioflux.web.protocols import interrupts
from trioflux.web.protocols.translator import Json, Translator, encode_event, split_text_template

MODEL_ID = "trioflux"

_TEXT_FIELDS = {CONTENT: "content", REASONING: "reasoning_content"}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def build_error_body(code: str, message: str, status: int, param: str | None = None) -> Json:
    """Return OpenAI's error object, whose `type` depends on the HTTP `status`."""
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def build_model_object() -> Json:
    """Return the one entry of `/v1/models`."""
    return {"id": MODEL_ID, "object": "model", "created": 0, "owned_by": "trioflux"}


class _OpenCalls:
    """Tracks a turn's calls that have no result, to find those for the client's `tool_names`."""

    def __init__(self, tool_names: Collection[str]) -> None:
        self._tool_names = tool_names
        self.calls: dict[str, Json] = {}

    def convert_interrupt(self, interrupt: Json) -> tuple[str, list[Json]]:
        """Return the text and the `tool_calls` that the completion ends with.

        A question is text, unless the client has a tool for it: the next message answers it.
        """
        asked_call = interrupts.get_displayed_call(interrupt)
        if interrupts.is_question(interrupt) and asked_call["name"] not in self._tool_names:
            question, choices = interrupts.parse_question(interrupt)
            return "\n- ".join([question, *choices]), []
        names = {asked_call["name"], *self._tool_names}
        return "", [
            {
                "id": id,
                "type": "function",
                "function": {
                    "name": call["name"],
                    "arguments": encode_json(call["arguments"]).decode(),
                },
            }
            for id, call in (self.calls | {asked_call["id"]: asked_call}).items()
            if call["name"] in names
        ]


class CompletionBuilder:
    """Collects a turn's text, for a request that does not stream."""

    def __init__(self, turn_id: str, created: int, tool_names: Collection[str]) -> None:
        self._open_calls = _OpenCalls(tool_names)
        self._common_fields = _build_common_fields(turn_id, created, "chat.completion")
        self._texts: dict[str, list[str]] = {CONTENT: [], REASONING: []}

    def add_frames(self, frames: list[Frame]) -> None:
        """Append the content and reasoning in `frames`."""
        for kind, texts in self._texts.items():
            texts.append("".join([frame.payload for frame in frames if frame.type == kind]))
        for frame in frames:
            if frame.type == TOOL_CALL:
                self._open_calls.calls[frame.payload["id"]] = frame.payload
            elif frame.type == TOOL_RESULT:
                self._open_calls.calls.pop(frame.payload["id"], None)

    def build_body(self, terminal_frame: Frame) -> Json:
        """Return the `chat.completion` object, given a `done` or an `interrupt` frame."""
        done, content = terminal_frame.payload, "".join(self._texts[CONTENT])
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        finish = _get_finish_reason(done.get("reason", ""))
        if terminal_frame.type == INTERRUPT:
            question, calls = self._open_calls.convert_interrupt(done)
            message["content"] = "\n\n".join(filter(None, [content, question])) or None
            if calls:
                message["tool_calls"], finish = calls, "tool_calls"
        if reasoning := "".join(self._texts[REASONING]):
            message[_TEXT_FIELDS[REASONING]] = reasoning
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": finish}
        return self._common_fields | {"choices": [choice], **_build_usage_field(done["usage"])}


class ChunkEncoder(Translator):
    """Encodes a streamed completion. It omits the server's calls, which a client would run."""

    def __init__(
        self, turn_id: str, created: int, include_usage: bool, tool_names: Collection[str]
    ) -> None:
        super().__init__()
        self._open_calls = _OpenCalls(tool_names)
        self._has_content = False
        self._common_fields = _build_common_fields(turn_id, created, "chat.completion.chunk")
        self._include_usage = include_usage

    def encode_start(self) -> bytes:
        """Return the first chunk, which has the role."""
        return self._encode_chunk({"role": "assistant", "content": ""})

    def _start_text(self, frame_type: str) -> tuple[bytes, bytes]:
        self._has_content |= frame_type == CONTENT
        return split_text_template(self._encode_chunk({_TEXT_FIELDS[frame_type]: ""}))

    def _encode_tool_call(self, call: Json) -> None:
        self._open_calls.calls[call["id"]] = call

    def _encode_tool_result(self, result: Json) -> None:
        self._open_calls.calls.pop(result["id"], None)

    def _encode_interrupt(self, interrupt: Json) -> None:
        question, calls = self._open_calls.convert_interrupt(interrupt)
        if question:
            separator = "\n\n" if self._has_content else ""
            self._events.append(self._encode_chunk({"content": separator + question}))
        for index, call in enumerate(calls):
            self._events.append(self._encode_chunk({"tool_calls": [{"index": index, **call}]}))
        self._finish_completion("tool_calls" if calls else "stop", interrupt["usage"])

    def _encode_done(self, reason: str, usage: Json) -> None:
        self._finish_completion(_get_finish_reason(reason), usage)

    def _finish_completion(self, finish_reason: str, usage: Json) -> None:
        self._events.append(self._encode_chunk({}, finish_reason))
        if self._include_usage and (usage_field := _build_usage_field(usage)):
            self._append_event(**self._common_fields, choices=[], **usage_field)
        self._events.append(b"data: [DONE]\n\n")

    def _encode_error(self, code: str, message: str) -> None:
        self._append_event(**build_error_body(code, message, ENDING_STATUS.get(code, 500)))

    def _encode_chunk(self, delta: Json, finish: str | None = None) -> bytes:
        return encode_event(
            **self._common_fields, choices=[{"index": 0, "delta": delta, "finish_reason": finish}]
        )


def _build_common_fields(turn_id: str, created: int, kind: str) -> Json:
    return {"id": f"chatcmpl-{turn_id}", "object": kind, "created": created, "model": MODEL_ID}


def _get_finish_reason(reason: str) -> str:
    return "length" if reason == "length" else "stop"


def _build_usage_field(usage: Json) -> Json:
    """Return no field if the model reported no counts, because 0 would be wrong."""
    input_tokens, output_tokens = usage.get("input_tokens"), usage.get("output_tokens")
    if input_tokens is None or output_tokens is None:
        return {}
    counts = {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    }
    if (cached_tokens := usage.get("cached_input_tokens")) is not None:
        counts["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
    if (reasoning_tokens := usage.get("reasoning_tokens")) is not None:
        counts["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
    return {"usage": counts}
