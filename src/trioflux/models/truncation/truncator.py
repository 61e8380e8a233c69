"""The retry loop that omits messages until a provider accepts the prompt."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence

import attrs

from trioflux.core.messages import Message
from trioflux.models import history
from trioflux.models.attachments import AttachmentLoader, load_attachments
from trioflux.models.errors import Refused, RequestRejected
from trioflux.models.output import Output
from trioflux.models.prompt import Prompt, Reply
from trioflux.models.truncation.planner import RetryPlanner
from trioflux.models.truncation.selection import (
    Selection,
    estimate_total_size,
    find_refused_messages,
)
from trioflux.session.turn import Turn

_MAX_CACHED_SESSIONS = 4096
_ALL_MESSAGES = Selection()


class Truncator:
    """Finds a selection of messages that one model accepts, and caches it per session."""

    def __init__(self) -> None:
        # By session id: the selection, and the id of its first message.
        self._selections: OrderedDict[str, tuple[Selection, str]] = OrderedDict()
        self._max_accepted_size = 0

    async def generate_reply(
        self,
        generate: Callable[[Prompt], Awaitable[Reply]],
        turn: Turn,
        prompt: Prompt,
        output: Output,
        loader: AttachmentLoader | None,
        *,
        is_history: bool,
        records_refusal: bool,
    ) -> Reply:
        """Return the result of `generate`, retrying a rejected `prompt` with fewer messages.

        `is_history` is true if `prompt` holds the session's stored messages. Only then are
        omissions cached and reported. With `records_refusal`, the ids of refused messages are
        stored. Raises the last error when no retry remains.
        """
        messages = prompt.messages
        selection = self._get_selection(turn, messages) if is_history else _ALL_MESSAGES
        if attachments := await load_attachments(turn, messages[selection.start :], loader):
            prompt = attrs.evolve(prompt, attachments=attachments)
        planner = RetryPlanner(turn, prompt, is_history, self._max_accepted_size)
        while True:
            if is_history:
                _report_selection(turn, messages, selection)
            selected_prompt = selection.build_prompt(prompt)
            try:
                reply = await generate(selected_prompt)
            except (Refused, RequestRejected) as error:
                retry = None if output.began else planner.get_next_selection(error, selection)
                if retry is None:
                    if records_refusal and isinstance(error, Refused) and not turn.open_calls:
                        await _record_refusal(turn, prompt, error, output)
                    raise
                selection = retry
            else:
                size = estimate_total_size(selected_prompt.messages)
                self._max_accepted_size = max(self._max_accepted_size, size)
                return reply
            finally:
                if is_history and output.began and planner.is_cacheable:
                    self._cache_selection(turn, messages, selection)

    def _get_selection(self, turn: Turn, messages: Sequence[Message]) -> Selection:
        selection, first_id = self._selections.get(turn.session_id, (_ALL_MESSAGES, ""))
        if selection.start < len(messages) and messages[selection.start].id == first_id:
            return selection
        return _ALL_MESSAGES  # none is cached, or the session was rewound

    def _cache_selection(
        self, turn: Turn, messages: Sequence[Message], selection: Selection
    ) -> None:
        if selection == _ALL_MESSAGES:
            return
        self._selections[turn.session_id] = selection, messages[selection.start].id
        self._selections.move_to_end(turn.session_id)
        if len(self._selections) > _MAX_CACHED_SESSIONS:
            self._selections.popitem(last=False)


def _report_selection(turn: Turn, messages: Sequence[Message], selection: Selection) -> None:
    """Set the fields of the `done` frame that list what `selection` omits."""
    turn.done_fields.pop("dropped_turns", None)
    if selection.start:
        dropped = messages[: selection.start]
        turn.done_fields["dropped_turns"] = sum(message.role == "user" for message in dropped)
    turn.done_fields.pop(history.OMITTED_KEY, None)
    if selection.omitted_ids and (ids := [m.id for m in messages if m.id in selection.omitted_ids]):
        turn.done_fields[history.OMITTED_KEY] = ids


async def _record_refusal(turn: Turn, prompt: Prompt, error: Refused, output: Output) -> None:
    """Store which messages later prompts omit, and add their ids to `error`."""
    is_repeated = history.is_after_refusal(turn.messages)
    refused = find_refused_messages(
        prompt, error, after_output=output.began, is_repeated=is_repeated
    )
    if refused:
        omitted = {history.OMITTED_KEY: [message.id for message in refused]}
        await turn.end_step(provider_state=omitted)
        error.details |= omitted
        subject = "message" if refused[0].role == "user" else "tool result"
        error.message += f" (the {subject} is omitted from later prompts)"
