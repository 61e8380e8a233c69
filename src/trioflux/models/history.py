"""Converting a stored history to prompt messages. The history is never modified."""

import secrets
from collections.abc import Collection, Sequence

import attrs

from trioflux.core.encoding import encode_json
from trioflux.core.messages import Message, ToolCall

# A step whose provider state has this key lists the ids of the messages that were refused.
OMITTED_KEY = "omitted_message_ids"
# Release 0.1.0 stored this for nearly any HTTP 400, so it does not identify refused content.
_V1_REFUSED = {"refused": True}
# The name of a user message that holds a client's system message. It is not to be answered alone.
_INSTRUCTIONS_NAME = "instructions"
_MAX_SUPERSEDED_RESULT_CHARACTERS = 2000
_OMITTED_RESULT = "(This result is left out, because the model's provider refused it.)"
_OMITTED_ATTACHMENT = "(An attachment is left out, because the model's provider refused it.)"


def filter_prompt_messages(messages: Sequence[Message]) -> list[Message]:
    """Return `messages` without empty replies, and without content refused in earlier turns."""
    filtered: list[Message] = []
    results_start = 0  # the index after the last assistant message in `filtered`
    omitted_ids: set[str] = set()
    for message in messages:
        state = message.provider_state
        if message.role == "assistant" and message.content.isspace():  # providers reject it
            message = attrs.evolve(message, content="")
        if message.role == "tool":
            _append_result(filtered, results_start, message)
        elif message.role != "assistant":
            if filtered and filtered[-1].role == "user" and filtered[-1].name == _INSTRUCTIONS_NAME:
                content = f"{filtered.pop().content}\n\n{message.content}"
                message = attrs.evolve(message, content=content)
            filtered.append(message)
        elif state and (OMITTED_KEY in state or state == _V1_REFUSED):
            omitted_ids.update(state.get(OMITTED_KEY, ()))
        elif message.reason == "interrupt" and not message.tool_calls and results_start:
            # This text was emitted while calls were open. As a separate message it would end the
            # resumed turn's prompt, which providers reject or treat as a prefill.
            step = filtered[results_start - 1]
            filtered[results_start - 1] = attrs.evolve(step, content=step.content + message.content)
        elif message.content or message.tool_calls or state:
            filtered.append(message)
            results_start = len(filtered)
    return omit_messages(filtered, omitted_ids)


def omit_messages(messages: Sequence[Message], omitted_ids: Collection[str]) -> list[Message]:
    """Return `messages` without the content of those in `omitted_ids`.

    A result becomes a note. A user message that was answered loses only its attachments.
    """
    if not omitted_ids:
        return list(messages)
    filtered = []
    for index, message in enumerate(messages, 1):
        if message.id not in omitted_ids:
            filtered.append(message)
        elif message.role == "tool":
            filtered.append(attrs.evolve(message, content=_OMITTED_RESULT))
        elif index < len(messages) and messages[index].role == "assistant":
            content = f"{_OMITTED_ATTACHMENT}\n\n{message.content}"
            filtered.append(attrs.evolve(message, content=content, attachment_ids=()))
    return filtered


def add_superseded_results(
    messages: list[Message], results: Sequence[tuple[ToolCall, Message]]
) -> None:
    """Describe each of `results`, which a rewind removed, in a user message of `messages`.

    That is the first one sent after the result, so that the prompts' prefix stays the same.
    """
    user_indexes = [index for index, message in enumerate(messages) if message.role == "user"]
    for call, result in reversed(results) if user_indexes else ():
        position = _get_position(result)
        # A user message has no event id, so the first later message identifies its turn.
        later_indexes = (i for i, m in enumerate(messages) if _get_position(m) > position)
        later_index = next(later_indexes, len(messages))
        index = max((i for i in user_indexes if i <= later_index), default=user_indexes[0])
        arguments = call.arguments if result.modified_args is None else result.modified_args
        note = (
            "(In a part of this conversation that was since replaced, the user approved a call to"
            f" {call.name} with {encode_json(arguments).decode()}. It was run, and was not undone."
            f" Its result: {result.content[:_MAX_SUPERSEDED_RESULT_CHARACTERS]})\n\n"
        )
        messages[index] = attrs.evolve(messages[index], content=note + messages[index].content)


def _get_position(message: Message) -> int:
    return int(message.event_id or 0)


def is_after_refusal(messages: Sequence[Message]) -> bool:
    """Return whether the last assistant message of the stored `messages` records a refusal."""
    states = (m.provider_state or {} for m in reversed(messages) if m.role == "assistant")
    return OMITTED_KEY in next(states, {})


def _append_result(filtered: list[Message], results_start: int, result: Message) -> None:
    if result.modified_args is not None:
        arguments = encode_json(result.modified_args).decode()
        note = f"(The person who approved this call changed its arguments to {arguments}.)\n"
        result = attrs.evolve(result, content=note + result.content)
    filtered.append(result)
    calls = filtered[results_start - 1].tool_calls if results_start else ()
    if 1 < len(calls) == len(filtered) - results_start:
        # Results are stored in completion order, but some chat templates match them by index.
        call_indexes = {call.id: index for index, call in enumerate(calls)}
        filtered[results_start:] = sorted(
            filtered[results_start:], key=lambda m: call_indexes.get(m.tool_call_id or "", 0)
        )


def deduplicate_call_ids(
    calls: Sequence[ToolCall], history: Sequence[Message]
) -> tuple[ToolCall, ...]:
    """Return `calls`, with a new id for each whose id is empty, repeated or used in `history`."""
    used_ids = {"", *(call.id for message in history for call in message.tool_calls)}
    unique_calls = []
    for call in calls:
        if call.id in used_ids:
            # Mistral requires ids of 9 characters.
            call = attrs.evolve(call, id=secrets.token_hex(5)[:9])
        used_ids.add(call.id)
        unique_calls.append(call)
    return tuple(unique_calls)
