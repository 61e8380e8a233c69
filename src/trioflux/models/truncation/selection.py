"""Selecting the messages for a retry, and identifying those that caused a rejection."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import attrs

from trioflux.core.encoding import encode_json
from trioflux.core.files import is_file_id
from trioflux.core.messages import Message
from trioflux.models import history
from trioflux.models.errors import ContextOverflow, Refused
from trioflux.models.files import UNREADABLE_FILE_NOTE
from trioflux.models.prompt import Document, Prompt

# A smaller message fits in any context, so an overflow has another cause, such as max_tokens.
_MIN_OVERSIZED_CHARACTERS = 512
_MAX_SINGLE_OMISSIONS = 8


@attrs.frozen
class Selection:
    """The messages from index `start`, except those in `omitted_ids`.

    The uploaded files in `omitted_file_ids` are replaced by a note.
    """

    start: int = 0
    omitted_ids: frozenset[str] = frozenset()
    omitted_file_ids: frozenset[str] = frozenset()

    def apply(self, messages: Sequence[Message]) -> list[Message]:
        """Return the selected part of `messages`."""
        return history.omit_messages(messages[self.start :], self.omitted_ids)

    def omit(self, messages: Sequence[Message]) -> "Selection":
        """Return a selection that also omits `messages`."""
        return attrs.evolve(self, omitted_ids=self.omitted_ids | {m.id for m in messages})

    def build_prompt(self, prompt: Prompt) -> Prompt:
        """Return the selected part of `prompt`."""
        notes = dict.fromkeys(self.omitted_file_ids, UNREADABLE_FILE_NOTE)
        attachments = {**prompt.attachments, **notes}
        return attrs.evolve(prompt, messages=self.apply(prompt.messages), attachments=attachments)


def iter_overflow_retries(
    prompt: Prompt, selection: Selection, has_ids: bool
) -> Iterator[Selection]:
    """Yield successively smaller selections of `prompt.messages`, down to the newest turn.

    Single messages are omitted only if `has_ids`, which is true of a stored history.
    """
    messages = prompt.messages
    earlier = selection.apply(messages)[: -len(_get_newest_messages(messages)) or None]
    # Omit an unanswered message that is larger than all others before dropping any turn.
    total_size = estimate_total_size(earlier)
    unanswered = _filter_oversized_messages(prompt, _find_unanswered_messages(messages, selection))
    if has_ids and 2 * estimate_total_size(unanswered) > total_size:
        yield (selection := selection.omit(unanswered))
    yield from iter_truncations(messages, selection)


def iter_truncations(messages: Sequence[Message], selection: Selection) -> Iterator[Selection]:
    """Yield selections that drop more and more of the oldest turns of `messages`."""
    # Dropping at least a quarter frees space for several more turns, during which the provider's
    # prompt cache stays valid. Halving bounds the number of retries.
    retry_count = 0
    while start := _find_truncation_index(
        messages, selection.start, 0.75 if retry_count < 4 else 0.5
    ):
        retry_count += 1
        yield (selection := attrs.evolve(selection, start=start))


def iter_rejection_retries(
    messages: Sequence[Message], selection: Selection, *, is_repeated: bool
) -> Iterator[Selection]:
    """Yield selections that each omit earlier content which may have caused a rejection.

    Turns that were answered are dropped only if `is_repeated`: an earlier turn failed likewise.
    """
    candidates = _find_unanswered_messages(messages, selection)
    candidates += [
        message
        for message in messages[selection.start : -1]
        if message.attachment_ids and message.id not in selection.omitted_ids
    ]
    candidates = list({message.id: message for message in candidates}.values())
    if len(candidates) > 1:
        for candidate in candidates[:_MAX_SINGLE_OMISSIONS]:
            yield selection.omit([candidate])
    if candidates:
        yield selection.omit(candidates)
    while is_repeated and (start := _find_truncation_index(messages, selection.start, 0.25)):
        yield (selection := attrs.evolve(selection, start=start))


def iter_file_omissions(
    prompt: Prompt, selection: Selection, *, includes_text: bool
) -> Iterator[Selection]:
    """Yield selections that replace uploaded files by a note: single ones first, and last all."""
    messages = selection.apply(prompt.messages)
    file_ids = [
        id
        for id in dict.fromkeys(id for m in reversed(messages) for id in m.attachment_ids)
        if is_file_id(id)
        and id not in selection.omitted_file_ids
        and (includes_text or not isinstance(prompt.attachments[id], str))
    ]
    groups = [frozenset([id]) for id in file_ids[:_MAX_SINGLE_OMISSIONS]]
    groups.append(frozenset(id for id in file_ids if isinstance(prompt.attachments[id], Document)))
    for group in dict.fromkeys([*groups, frozenset(file_ids)]):
        if group:
            yield attrs.evolve(selection, omitted_file_ids=selection.omitted_file_ids | group)


def estimate_total_size(messages: Sequence[Message]) -> int:
    """Return the approximate size of `messages` in a prompt, in characters."""
    return sum(map(_estimate_size, messages))


def has_unanswered_messages(messages: Sequence[Message]) -> bool:
    """Return whether an earlier turn in `messages` ended without an answer."""
    return bool(_find_unanswered_messages(messages, Selection()))


def find_refused_messages(
    prompt: Prompt, error: Refused, *, after_output: bool, is_repeated: bool
) -> list[Message]:
    """Return the messages of `prompt` whose own content caused `error`, after the last retry."""
    newest = _get_newest_messages(prompt.messages)
    if isinstance(error, ContextOverflow):
        return _filter_oversized_messages(prompt, newest)
    if after_output:  # no retry was possible, so none can identify the message later
        return newest + (
            _find_unanswered_messages(prompt.messages, Selection()) if is_repeated else []
        )
    # Among several results, the next turn's retries identify the refused one.
    return newest if len(newest) == 1 else []


def _get_newest_messages(messages: Sequence[Message]) -> list[Message]:
    """Return what the model is to answer: the last user message, or the last step's results."""
    if messages and messages[-1].role == "user":
        return [messages[-1]]
    index = len(messages)
    while index and messages[index - 1].role == "tool":
        index -= 1
    return list(messages[index:])


def _find_unanswered_messages(messages: Sequence[Message], selection: Selection) -> list[Message]:
    """Return the selected user messages and results that got no answer, newest first."""
    unanswered = []
    is_answered = True  # excludes the newest messages
    for message in reversed(messages[selection.start :]):
        if not is_answered and message.role != "assistant":
            unanswered.append(message)
        if message.role != "tool":
            is_answered = message.role == "assistant"
    return [message for message in unanswered if message.id not in selection.omitted_ids]


def _filter_oversized_messages(prompt: Prompt, messages: Sequence[Message]) -> list[Message]:
    """Return those of `messages` that are larger than the system prompt and the tools together."""
    tools = [(tool.name, tool.description, tool.parameters) for tool in prompt.tools]
    threshold = max(len(prompt.system or "") + len(encode_json(tools)), _MIN_OVERSIZED_CHARACTERS)
    sizes = list(map(_estimate_size, messages))
    threshold = max(threshold, max(sizes, default=0) // 4)
    return [message for message, size in zip(messages, sizes, strict=True) if size > threshold]


def _find_truncation_index(messages: Sequence[Message], start: int, fraction: float) -> int | None:
    """Return the start index that keeps at most `fraction` of the earlier turns after `start`.

    Returns None if only the newest turn remains.
    """
    turn_indexes = [i for i in range(start + 1, len(messages)) if messages[i].role == "user"]
    if not turn_indexes:
        return None
    sizes = list(accumulate(map(_estimate_size, messages[start : turn_indexes[-1]])))
    return next(i for i in turn_indexes if sizes[i - start - 1] >= sizes[-1] * (1 - fraction))


def _estimate_size(message: Message) -> int:
    """Return the approximate size of `message` in a prompt, in characters."""
    calls = len(encode_json(message.tool_calls)) if message.tool_calls else 0
    return 16 + len(message.content) + calls + 4000 * len(message.attachment_ids)
