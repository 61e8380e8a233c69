"""`/ag-ui`, for AG-UI's `HttpAgent`. A thread is a session, and a run is a turn."""

from contextlib import suppress

import msgspec
from quart import Blueprint, Response

from trioflux.core.encoding import encode_json
from trioflux.core.errors import Conflict, InvalidRequest, NotFound
from trioflux.core.frames import DONE, Frame
from trioflux.core.history import list_open_calls
from trioflux.core.requests import validate_id
from trioflux.runtime.views import TurnInfo
from trioflux.session.reader import Reader
from trioflux.web.http.request_context import get_request_context
from trioflux.web.http.requests import read_json
from trioflux.web.http.responses import build_json_response
from trioflux.web.protocols.ag_ui.codec import RunEncoder
from trioflux.web.protocols.ag_ui.history import build_messages
from trioflux.web.protocols.ag_ui.request import RunInput
from trioflux.web.protocols.client_files import convert_new_message
from trioflux.web.protocols.client_history import get_trailing_user_message
from trioflux.web.protocols.conversation import (
    Conversation,
    TurnSource,
    build_buffered_sse_response,
    get_files_url,
    get_turns_until_interrupt,
    list_interrupts,
)
from trioflux.web.protocols.interrupts import Answer, get_displayed_call, is_client_tool
from trioflux.web.protocols.translator import Json
from trioflux.web.protocols.turn_options import TurnOptions

ag_ui = Blueprint("ag_ui", __name__, url_prefix="/ag-ui")

_PROTOCOL = "ag-ui"


class _StopBody(msgspec.Struct, rename="camel"):
    thread_id: str
    run_id: str | None = None


@ag_ui.post("", strict_slashes=False)
async def start_run() -> Response:
    """Start a run, or attach to the one with the same `runId`, and stream its events."""
    body = await read_json(RunInput)
    thread = await Conversation.open(_PROTOCOL, body.thread_id)
    try:
        return await _find_or_start_run(thread, body)
    except (Conflict, InvalidRequest) as error:
        # The protocol requires RUN_ERROR for a missing or invalid decision.
        if isinstance(error, InvalidRequest) and not body.resume:
            raise
        return build_buffered_sse_response(
            RunEncoder(body).encode_refusal(error.code, error.message)
        )


@ag_ui.post("/connect", strict_slashes=False)
async def connect_thread() -> Response:
    """Send the thread's history and state, and then its running turn or pending interrupt."""
    body = await read_json(RunInput)
    return await _connect(await Conversation.open(_PROTOCOL, body.thread_id), body)


@ag_ui.post("/stop", strict_slashes=False)
async def stop_run() -> Response:
    """Stop the run `runId`, or every run of the thread."""
    body = await read_json(_StopBody)
    run_id = None if body.run_id is None else validate_id("runId", body.run_id)
    thread = await Conversation.open(_PROTOCOL, body.thread_id)
    return build_json_response({"stopped": await thread.stop(run_id)})


async def _find_or_start_run(thread: Conversation, body: RunInput) -> Response:
    run_id, options = validate_id("runId", body.run_id), await _parse_options(thread, body)
    with suppress(NotFound):
        source = await thread.attach_turn(await thread.session.turn(run_id))
        return _build_response(thread, RunEncoder(body), source)
    messages, entry = body.parse_messages(), body.parse_resume()
    if not (messages or entry):
        return await _connect(thread, body)
    user_message = get_trailing_user_message(messages)
    # After an aborted or failed run, the client resends its decision with a new message.
    if user_message is None or (
        entry and (thread.find_user_message(user_message.id) or not thread.last_user_message)
    ):
        return await _answer_interrupts(thread, body, options)
    if entry and entry.is_approval:
        pending = (await thread.session.info()).interrupt
        if pending and pending["interrupt_id"] == entry.interrupt_id:
            raise Conflict("a new message rejects this call: send the approval in its own run")
    message = await convert_new_message(user_message)
    reader = await thread.send_message(message, messages[:-1], run_id, options)
    return _build_response(thread, RunEncoder(body), reader)


async def _parse_options(thread: Conversation, body: RunInput) -> TurnOptions:
    options, limit = body.parse_options(), get_request_context().runtime.limits.max_context_bytes
    # A client returns the state that it was sent, which may be larger than a context can be.
    if body.state and thread.exists and body.state == await thread.session.get_state():
        is_too_large = len(encode_json(body.state)) > limit // 2
        options["context"]["state"] = None if is_too_large else body.state
    return options


async def _answer_interrupts(
    thread: Conversation, body: RunInput, options: TurnOptions
) -> Response:
    """Apply the run's decision and results. Each takes one turn, and all are sent as one run."""
    turns, results = await thread.get_last_response_turns(), body.parse_results()
    interrupt, answer = _find_first_answer(turns, body, results)
    earlier_turns = get_turns_until_interrupt(interrupt["interrupt_id"], turns)
    open_calls = list_open_calls([message for turn in earlier_turns for message in turn.messages])
    encoder = RunEncoder(body, [call.to_json() for call in open_calls])
    if body.resume:
        encoder.replace_result(get_displayed_call(interrupt)["id"])
    unsent_ids, events = {call.id for call in open_calls if call.id in results}, b""
    while True:
        unsent_ids.discard(get_displayed_call(interrupt)["id"])
        turn_id = None if unsent_ids else body.run_id
        source = await thread.send_answer(
            turns, interrupt["interrupt_id"], answer, turn_id, options
        )
        if not unsent_ids:
            return _build_response(thread, encoder, source, events)
        # With calls still open, this turn runs only tools, so it can be read before responding.
        encoder.start_turn(_get_turn_id(source), answered_call_ids=unsent_ids)
        if isinstance(source, Reader):
            while not source.finished and (chunk := await source.read()):
                events += encoder.translate(chunk)
        else:
            events += encoder.encode_history(source.messages, source.ending)
        if encoder.answered_interrupt is None:
            return thread.build_response(None, encoder, encoder.encode_start() + events)
        interrupt = encoder.answered_interrupt
        answer = results[interrupt["tool_call"]["id"]]
        turns = await thread.get_last_response_turns()


def _find_first_answer(
    turns: list[TurnInfo], body: RunInput, results: dict[str, Answer]
) -> tuple[Json, Answer]:
    interrupts, entry = list_interrupts(turns), body.parse_resume()
    for interrupt in reversed(interrupts):
        if entry and entry.interrupt_id == interrupt["interrupt_id"]:
            return interrupt, entry.parse_answer(interrupt)
        if is_client_tool(interrupt) and (
            result := results.get(get_displayed_call(interrupt)["id"])
        ):
            return interrupt, result
        if not entry and len(interrupts) == len(turns):
            raise Conflict(
                f"the interrupt {interrupt['interrupt_id']} needs an answer in resume,"
                " a tool message, or a new message"
            )
    if entry:
        raise Conflict("the thread is not waiting on this interrupt")
    raise InvalidRequest("the last message must be the user's, or a client tool's result")


async def _connect(thread: Conversation, body: RunInput) -> Response:
    encoder, ending = RunEncoder(body), Frame(DONE, None, {"reason": "complete"})
    if not thread.exists:
        return build_buffered_sse_response(
            encoder.encode_snapshots([], {}) + encoder.encode_history([], ending)
        )
    turns = await thread.get_last_response_turns()
    latest_turn = turns[-1] if turns else None
    running_id = latest_turn.id if latest_turn and not latest_turn.ending else ""
    history, files = await thread.read_history()
    # The running turn's frames are replayed from its start.
    history = [each for each in history if each.turn_id != running_id or not each.event_id]
    encoder = RunEncoder(body, [call.to_json() for call in list_open_calls(history)])
    events = encoder.encode_snapshots(
        build_messages(history, files, get_files_url()), await thread.session.get_state()
    )
    if latest_turn and running_id:
        encoder.start_turn(running_id)
        return thread.build_response(await thread.attach_turn(latest_turn), encoder, events)
    ending = latest_turn.ending if latest_turn and latest_turn.ending else ending
    return thread.build_response(None, encoder, events + encoder.encode_history([], ending))


def _build_response(
    thread: Conversation, encoder: RunEncoder, source: TurnSource, earlier_events: bytes = b""
) -> Response:
    encoder.start_turn(_get_turn_id(source))
    return thread.build_response(source, encoder, encoder.encode_start() + earlier_events)


def _get_turn_id(source: TurnSource) -> str:
    return source.turn_id if isinstance(source, Reader) else source.id
