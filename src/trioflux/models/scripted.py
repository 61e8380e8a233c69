"""A scripted model, for tests and for demonstrations that need no API key."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import trio

from trioflux.core.encoding import encode_json
from trioflux.core.errors import UpstreamError
from trioflux.models.base import Model
from trioflux.models.decoding import parse_tool_call
from trioflux.models.output import Output
from trioflux.models.prompt import CutReply, Prompt, Reply
from trioflux.session.turn import Turn


@attrs.frozen
class Think:
    """A script step that emits `text` as one `reasoning` frame."""

    text: str


@attrs.frozen
class Call:
    """A script step that calls the tool `name`. String `arguments` are unvalidated JSON."""

    name: str
    arguments: dict[str, Any] | str = attrs.Factory(dict)


@attrs.frozen
class Pause:
    """A script step that sleeps for `seconds` on Trio's clock."""

    seconds: float


@attrs.frozen
class Fail:
    """A script step that ends the turn as `upstream_error`, with `message`."""

    message: str = "the scripted model failed"


Step = str | Think | Call | Pause | Fail
Script = Step | Iterable[Step]


class ScriptedModel(Model):
    """A model that replies to each call with the next script.

    In a later attempt of a turn, a call that was cut off continues its script. A new instance
    then starts at the script whose index is the number of replies in the prompt.

    Args:
        *scripts: Each is a step, an iterable of steps, or a function from the `Prompt` to either. A
            string step is one `content` frame. If the last script is a function, it handles all
            remaining calls.
        record: Whether to append each `Prompt` to the list `prompts`.
    """

    # These only affect token sampling, so a script can accept and ignore them.
    sampling_fields = frozenset(
        {"temperature", "top_p", "frequency_penalty", "presence_penalty", "seed"}
    )
    provider_name = "scripted"
    continues_exactly = True

    def __init__(self, *scripts: Script | Callable[[Prompt], Script], record: bool = True) -> None:
        super().__init__("scripted")
        self.prompts: list[Prompt] = []
        self._scripts = list(scripts)
        self._records_prompts = record
        self._call_count = 0
        self._script_indexes: dict[tuple[object, ...], int] = {}

    async def generate(self, turn: Turn, prompt: Prompt, output: Output) -> Reply:
        """Run the next script. Raises `UpstreamError` at a `Fail`, or if no script remains."""
        await trio.lowlevel.checkpoint()
        texts, calls = [], []
        steps = self._get_next_steps(turn, prompt)
        for step in _skip_sent_steps(steps, prompt.cut_reply) if prompt.cut_reply else steps:
            output.began = True
            match step:
                case str():
                    texts.append(step)
                    await output.emit([(False, step)])
                case Think():
                    await output.emit([(True, step.text)])
                case Call(name, arguments):
                    arguments_json = (
                        arguments if isinstance(arguments, str) else encode_json(arguments).decode()
                    )
                    calls.append(parse_tool_call("", name, arguments_json, is_truncated=False))
                case Pause():
                    await trio.sleep(step.seconds)
                case Fail():
                    raise UpstreamError(step.message)
                case _:
                    raise TypeError(f"expected str, Think, Call, Pause or Fail, not {step!r}")
        return Reply("".join(texts), tuple(calls))

    def _get_next_steps(self, turn: Turn, prompt: Prompt) -> Iterable[Step]:
        if self._records_prompts:
            self.prompts.append(prompt)
        if prompt.cut_reply:  # a function must see the prompt that it saw before
            messages = prompt.messages[: prompt.cut_reply.message_count]
            prompt = attrs.evolve(prompt, messages=messages)
        scripts, index = self._scripts, self._select_script_index(turn, prompt)
        if index >= len(scripts) and not (scripts and callable(scripts[-1])):
            raise UpstreamError(f"the scripted model has no script for call {index + 1}")
        script = scripts[min(index, len(scripts) - 1)]
        if isinstance(script, Iterator):  # a later attempt reads it again
            scripts[index], script = itertools.tee(script)
        steps = script(prompt) if callable(script) else script
        return [steps] if isinstance(steps, Step) else steps

    def _select_script_index(self, turn: Turn, prompt: Prompt) -> int:
        messages, index = prompt.messages, self._call_count
        last_content = messages[-1].content if messages else None
        key = turn.session_id, turn.id, prompt.system, len(messages), last_content
        if turn.attempt > 1:
            if not index:
                index = sum(bool(m.role == "assistant" and m.turn_id) for m in messages)
            index = self._script_indexes.get(key, index)
        if index < len(self._scripts):
            self._script_indexes[key] = index
        self._call_count = max(self._call_count, index + 1)
        return index


def _skip_sent_steps(steps: Iterable[Step], cut_reply: CutReply) -> Iterator[Step]:
    """Yield `steps` without the text and reasoning of `cut_reply`, and the pauses within them."""
    text_length, reasoning_length = len(cut_reply.text), len(cut_reply.reasoning)
    for step in steps:
        if isinstance(step, str) and text_length > 0:
            yield from [step[text_length:]] if len(step) > text_length else []
            text_length -= len(step)
        elif isinstance(step, Think) and reasoning_length > 0:
            if len(step.text) > reasoning_length:
                yield Think(step.text[reasoning_length:])
            reasoning_length -= len(step.text)
        elif not isinstance(step, Pause) or max(text_length, reasoning_length) <= 0:
            yield step


def generate_word_steps(
    text: str, *, thinking: bool = False, seconds: float = 0.02
) -> Iterator[Step]:
    """Yield a step per word of `text`, as reasoning if `thinking`, each with a `seconds` pause."""
    for word in re.findall(r"\s*\S+|\s+", text):
        yield Think(word) if thinking else word
        yield Pause(seconds)
