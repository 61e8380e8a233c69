"""Building an attempt's input from the store, and serving its later reads."""

from collections.abc import Sequence

import attrs
import msgspec

from trioflux.core import changes
from trioflux.core.errors import NotFound
from trioflux.core.files import File
from trioflux.core.history import merge_tool_text
from trioflux.core.journal.replay import Replay
from trioflux.core.journal.restore import restore_transcript
from trioflux.core.journal.state import EMPTY_STATE
from trioflux.core.messages import Message, Usage
from trioflux.core.records import QUEUED_REQUEST_PREFIX, SessionRecord, decode_request
from trioflux.core.requests import TurnRequest
from trioflux.core.transcript import Transcript
from trioflux.runtime.node import Node
from trioflux.runtime.scheduling.recovery import read_journal, read_sent_frames
from trioflux.session.execution import TurnExecution
from trioflux.session.steps.turn_input import TurnInput


@attrs.define
class _Services:
    _node: Node
    _execution: TurnExecution
    _session_id: str
    _user: str | None
    _taken_ids: set[str] = attrs.Factory(set)

    def set_detach_seconds(self, seconds: float) -> None:
        self._execution.detach_seconds = seconds
        self._execution.update_detach_deadline()

    async def read_file(self, file_id: str) -> File:
        return await self._node.files.read(file_id, user=self._user)

    async def read_entry(self, key: str) -> bytes:
        if (entry := await self._node.store.get_entry(self._session_id, key)) is None:
            raise NotFound("no such session")
        return entry

    async def take_steering(self) -> list[TurnRequest]:
        if not self._execution.has_steering:
            return []
        self._execution.has_steering = False
        record = await self._node.repository.get_session(self._session_id, self._user)
        requests = []
        for queued in record.control.queue:
            is_stopped = queued.id in record.control.stopped_turn_ids
            if queued.is_steering and not is_stopped and queued.id not in self._taken_ids:
                self._taken_ids.add(queued.id)
                entry = await self.read_entry(QUEUED_REQUEST_PREFIX + queued.id)
                requests.append(decode_request(entry))
        return requests


async def build_turn_input(
    node: Node,
    execution: TurnExecution,
    record: SessionRecord,
    history: Sequence[Message],
    own_messages: Sequence[Message],
) -> TurnInput:
    """Return the input for the attempt that `record` describes, whose start may be unwritten."""
    turn, repository = record.turn, node.repository
    assert turn and turn.request and turn.deadline is not None
    request, shared = turn.request, execution.result.shared
    opening = [m for m in own_messages[:1] if m.role == "user" and not request.is_decision]
    if opening:
        request = attrs.evolve(request, content=opening[0].content)
    if answered := turn.interrupt:
        context = answered.context if request.context is None else request.context
        client_tools = request.client_tools or answered.client_tools
        request = attrs.evolve(request, context=context, client_tools=client_tools)
    decision = changes.get_decision(answered, request)

    shared.encoded_state = saved_state = await _read_state(node, record, turn.initial_state_key)
    shared.state = msgspec.json.decode(saved_state)
    replay = None
    if turn.attempt_count == 1:
        transcript = Transcript(record, own_messages, decision, saved_state)
    else:
        sent, events = await read_sent_frames(node, record), await read_journal(node, record)
        saved_state = await _read_state(node, record, turn.state_key)
        transcript = restore_transcript(record, own_messages, sent, events, decision, saved_state)
        if turn.initial_state_key != turn.state_key:
            shared.encoded_state = b""
        replay = Replay(events, sent, shared.state, len(opening))
        # A crash may have cut off a model call that was never metered.
        is_unmetered = turn.usage == Usage() and not (turn.crash_count and sent)
        shared.usages = [] if is_unmetered else [attrs.evolve(turn.usage)]
    return TurnInput(
        record=record,
        request=request,
        access_token=execution.access_token,
        history=merge_tool_text(history),
        superseded_results=await repository.read_superseded_results(record),
        decision=decision,
        transcript=transcript,
        result=execution.result,
        replay=replay,
        supports_interrupts=node.keeps_sessions,
        wall_seconds=(
            node.limits.max_wall_seconds
            if turn.attempt_count == 1
            else max(turn.deadline - repository.get_time(), 0)
        ),
        limits=node.limits,
        services=_Services(node, execution, record.id, record.owner),
        resources=node.resources,
        timers=node.timers,
    )


async def _read_state(node: Node, record: SessionRecord, key: str | None) -> bytes:
    return (await node.store.get_entry(record.id, key) if key else None) or EMPTY_STATE
