"""Assembling one reply from several requests, each of which continues the one before."""

import io
import logging
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Protocol

import attrs
import trio

from trioflux.core.messages import Message, Usage
from trioflux.models.error_classification import get_backoff_seconds
from trioflux.models.errors import RetryableError
from trioflux.models.output import Output
from trioflux.models.overlap import OverlapFilter
from trioflux.models.prompt import CutReply, Delta, Prompt, Reply
from trioflux.session.turn import Turn

logger = logging.getLogger("trioflux")

# Current Anthropic models reject a request that ends in assistant text, and others start again.
_CONTINUE_INSTRUCTION = (
    "Your reply was cut off. Continue it from exactly where it stops, even in the middle of a"
    " word. Do not repeat any of it, and do not mention the interruption."
)


class ReplyGenerator(Protocol):
    """The part of a `Model` that a `ReplyBuilder` uses."""

    max_retries: int
    continues_exactly: bool
    text_state_keys: frozenset[str]

    async def generate(self, turn: Turn, prompt: Prompt, output: Output) -> Reply: ...


class ReplyBuilder:
    """Streams one reply to `output`, after `sent_deltas`, which an earlier attempt delivered.

    With `streams_text` false only reasoning is streamed, and a cut reply is requested again.

    Attributes:
        extra_messages: Appended to each prompt, and never stored.
        usages: The token counts of each request that may have used tokens.
    """

    def __init__(
        self, output: Output, sent_deltas: Sequence[Delta] = (), *, streams_text: bool = True
    ) -> None:
        self.output = output
        self.extra_messages: Sequence[Message] = ()
        self.usages: list[Usage] = []
        self._streams_text = streams_text
        self._buffers = io.StringIO(newline=""), io.StringIO(newline="")  # text, reasoning
        self._unused_usage: Usage | None = output.usage
        self._source_urls: set[str] = set()
        for is_reasoning, text in sent_deltas:
            self._buffers[is_reasoning].write(text)

    @property
    def text(self) -> str:
        """The text that has been delivered."""
        return self._buffers[False].getvalue()

    async def generate_reply(self, model: ReplyGenerator, turn: Turn, prompt: Prompt) -> Reply:
        """Return the whole reply, continuing it up to `model.max_retries` times.

        Sets `output.began` once a request has output. Raises the last request's error.
        """
        retry_count = 0
        while True:
            self.usages.append(usage := self._unused_usage or turn.meter())
            request_output = Output(self._emit, usage, emit_source=self._emit_source)
            self._unused_usage = None
            try:
                return await self._request_reply(model, turn, prompt, request_output)
            except Exception as error:
                if not request_output.began:  # the model has made its own retries
                    self._unused_usage = self.usages.pop()
                    raise
                if not isinstance(error, RetryableError):
                    raise
                usage.complete = False
                seconds = get_backoff_seconds(error, retry_count)
                if retry_count >= model.max_retries or seconds is None:
                    raise
                logger.warning("continuing %r in %.1f s: %s", model, seconds, error.message)
            finally:
                self.output.began |= request_output.began
            retry_count += 1
            await trio.sleep(seconds)

    async def _request_reply(
        self, model: ReplyGenerator, turn: Turn, prompt: Prompt, output: Output
    ) -> Reply:
        if self.extra_messages:
            prompt = attrs.evolve(prompt, messages=[*prompt.messages, *self.extra_messages])
        if not any(buffer.tell() for buffer in self._buffers):
            return await model.generate(turn, prompt, output)
        cut_reply = CutReply(self.text, self._buffers[True].getvalue(), len(prompt.messages))
        messages = list(prompt.messages)
        if has_text := bool(cut_reply.text.strip()):
            messages += Message("assistant", cut_reply.text), Message("user", _CONTINUE_INSTRUCTION)
        overlap_filter = OverlapFilter("" if model.continues_exactly else cut_reply.text)
        output.emit = partial(self._emit_without_overlap, overlap_filter)
        prompt = attrs.evolve(prompt, messages=messages, cut_reply=cut_reply)
        reply = await model.generate(turn, prompt, output)
        if remainder := overlap_filter.flush():
            await self._emit([(False, remainder)])
        if not cut_reply.text:
            return reply
        state = reply.provider_state
        # State that holds the last request's text would replace the whole text in later prompts.
        # A paused reply cannot go on without it.
        if state and has_text and reply.finish != "paused":
            state = {key: state[key] for key in state if key not in model.text_state_keys}
        return attrs.evolve(reply, text=self.text, provider_state=state or None)

    def _emit(self, deltas: list[Delta]) -> Awaitable[None]:
        if not self._streams_text:
            deltas = [delta for delta in deltas if delta[0]]
        for is_reasoning, text in deltas:
            self._buffers[is_reasoning].write(text)
        return self.output.emit(deltas)

    def _emit_without_overlap(
        self, overlap_filter: OverlapFilter, deltas: list[Delta]
    ) -> Awaitable[None]:
        filtered = [
            (is_reasoning, text if is_reasoning else overlap_filter.feed(text))
            for is_reasoning, text in deltas
        ]
        return self._emit([delta for delta in filtered if delta[1]])

    async def _emit_source(self, url: str, title: str | None) -> None:
        if url not in self._source_urls:
            self._source_urls.add(url)
            await self.output.emit_source(url, title)
