"""What a store keeps, and the atomic write that changes it.

A session is two JSON documents, each with its own version for compare-and-set: the
`SessionRecord`, which the running turn owns, and its `SessionControl`, which any node may change
at any time. Beside them are its turns, an append-only log of messages, its frames, and entries.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs
import msgspec

from trioflux.core.encoding import encode_json
from trioflux.core.frames import ERROR, Chunk, Ending
from trioflux.core.interrupts import Interrupt
from trioflux.core.messages import Message, ToolCall, Usage
from trioflux.core.requests import TurnRequest
from trioflux.core.transitions import TurnState

Status = Literal["idle", "running", "interrupted", "done", "error"]

# An entry is bytes under a key of one session. These are the prefixes of the keys.
QUEUED_REQUEST_PREFIX = "request/"  # + turn id: the JSON of a queued turn's `TurnRequest`
TEXT_SIZES_PREFIX = "sizes/"  # + turn id: see `Transcript.text_sizes`
STATE_PREFIX = "state/"  # + turn id: `turn.state` as that turn left it
JOURNAL_PREFIX = "journal/"  # + index: the next `JournalEvent`s of the active turn
STEERED_PREFIX = "steered/"  # + turn id: a steering message's digest, and the turn that it joined
SUBAGENT_PREFIX = "subagent/"  # a sub-agent that waits for a decision: see `waiting_calls`


@attrs.frozen
class TurnRecord:
    """A turn that has left the queue."""

    id: str
    digest: str
    first_id: int
    # The index in the message log of the turn's first message.
    first_message: int
    state: TurnState = TurnState.RUNNING
    # As of the latest write.
    usage: Usage = attrs.Factory(Usage)
    attempt_count: int = 1
    # The session's, as of the turn's start. They identify its branch of the history.
    superseded: tuple[tuple[int, int], ...] = ()
    # The entry that holds the session's state.
    state_key: str | None = None

    # Until it ends. The request has no `content` or `history`, which are in the message log.
    node: str | None = None
    request: TurnRequest | None = None
    deadline: float | None = None
    is_resumable: bool = False
    crash_count: int = 0
    journal_count: int = 0
    initial_state_key: str | None = None
    # The interrupt that it answers.
    interrupt: Interrupt | None = None

    # Once it has ended.
    last_id: int | None = None
    ending: Ending | None = None
    expires_at: float | None = None
    ended_unread: bool = False


@attrs.frozen
class QueuedTurn:
    id: str
    digest: str
    # The node that waits to run it. Empty if it needs one; None if it waits for a decision.
    node: str | None
    is_steering: bool = False
    deadline: float | None = None


@attrs.frozen
class SessionControl:
    """The part of a session that can change while another node runs its turn."""

    # Random, and new with each write.
    version: str
    title: str = ""
    metadata: dict[str, Any] = attrs.Factory(dict)
    queue: tuple[QueuedTurn, ...] = ()
    # Turns that were stopped and have not ended, including those that have not been sent yet.
    stopped_turn_ids: tuple[str, ...] = ()
    # If so, the title is no longer derived from the first message.
    is_title_set: bool = False

    @property
    def queue_node(self) -> str | None:
        """The node that is to run the first queued turn; None if no turn needs one."""
        return next((turn.node for turn in self.queue if turn.node is not None), None)

    def find_queued_turn(self, turn_id: str) -> QueuedTurn | None:
        return next((turn for turn in self.queue if turn.id == turn_id), None)


@attrs.frozen
class SessionRecord:
    id: str
    owner: str | None
    # Random, and new with each write, so only a writer that has seen the latest can write next.
    version: str
    created_at: float
    updated_at: float
    # Stored as a document of its own.
    control: SessionControl = SessionControl("")
    # The protocol and the client's own id, for a chat that a client named.
    chat: tuple[str, str] | None = None
    last_id: int = 0
    # The length of the message log, and its (start, stop) ranges that a rewind replaced.
    message_count: int = 0
    superseded: tuple[tuple[int, int], ...] = ()
    # The latest turn that has left the queue.
    turn: TurnRecord | None = None
    interrupt: Interrupt | None = None
    open_calls: tuple[ToolCall, ...] = ()
    # Open calls that cannot start without another write.
    deferred_call_ids: tuple[str, ...] = ()
    # Text in frames after this id is not in the message log yet.
    text_after: int = 0
    # Inclusive ranges of frame ids that were skipped because the store may have lost them.
    id_gaps: tuple[tuple[int, int], ...] = ()
    # Open calls that may run again after a crash.
    idempotent_call_ids: tuple[str, ...] = ()
    # For each open call whose sub-agent waits for a decision, the entry that holds that sub-agent.
    waiting_calls: dict[str, str] = attrs.Factory(dict)

    @property
    def ready_turns(self) -> tuple[QueuedTurn, ...]:
        """The queued turns, except steering messages that wait for a decision."""
        queue = self.control.queue
        return tuple(turn for turn in queue if not turn.is_steering) if self.interrupt else queue

    @property
    def unfinished_turn_ids(self) -> list[str]:
        """The ids of the active turn and the ready ones, in order."""
        return [turn.id for turn in (self.active_turn, *self.ready_turns) if turn]

    @property
    def active_turn(self) -> TurnRecord | None:
        """The turn that has started and not ended."""
        return self.turn if self.turn and self.turn.state is not TurnState.ENDED else None

    @property
    def running_node(self) -> str | None:
        """The node of the active turn, empty if it is suspended; None if there is no such turn."""
        return turn.node or "" if (turn := self.active_turn) else None

    @property
    def status(self) -> Status:
        if self.turn is None:
            return "idle"
        if self.turn.ending is None:
            return "running"
        if self.interrupt:
            return "interrupted"
        return "error" if self.turn.ending.type == ERROR else "done"


@attrs.frozen(kw_only=True)
class Change:
    """One atomic write. Each document is written only if its expected version is given.

    With neither, the change creates the session and writes both.
    """

    # The session as it is afterwards.
    session: SessionRecord
    expected_version: str | None = None
    expected_control_version: str | None = None
    # The end of the message log. The first may replace the log's last message.
    messages: Sequence[Message] = ()
    chunk: Chunk | None = None
    # None deletes an entry.
    entries: Mapping[str, bytes | None] = attrs.Factory(dict)
    # Files that the session refers to from now until it is deleted.
    file_ids: Sequence[str] = ()
    # Not applied if it would exceed `max_session_bytes` or `max_user_bytes`.
    checks_quota: bool = False
    # A tool may run once this is written, so it must be on disk first.
    durable: bool = False

    @property
    def creates(self) -> bool:
        return self.expected_version is None and self.expected_control_version is None

    @property
    def writes_record(self) -> bool:
        return self.creates or self.expected_version is not None

    @property
    def writes_control(self) -> bool:
        return self.creates or self.expected_control_version is not None

    @property
    def first_message(self) -> int:
        return self.session.message_count - len(self.messages)

    @property
    def expected_last_id(self) -> int:
        return self.chunk.first_id - 1 if self.chunk else self.session.last_id


@attrs.frozen
class FileRecord:
    """A file, whose bytes are stored as `part_count` parts."""

    id: str
    owner: str | None
    name: str
    media_type: str
    # When it is deleted if no session refers to it.
    expires_at: float
    size: int = 0
    part_count: int = 0
    is_complete: bool = False


_RECORD_FIELDS = [field.name for field in attrs.fields(SessionRecord) if field.name != "control"]
_decode_record = msgspec.json.Decoder(SessionRecord).decode
_decode_control = msgspec.json.Decoder(SessionControl).decode
decode_message = msgspec.json.Decoder(Message).decode
decode_turn = msgspec.json.Decoder(TurnRecord).decode
decode_request = msgspec.json.Decoder(TurnRequest).decode
decode_file = msgspec.json.Decoder(FileRecord).decode


def encode_message(message: Message) -> bytes:
    return encode_json(message.to_json())


def encode_session(record: SessionRecord) -> bytes:
    """Return the record's JSON without its `control`."""
    return encode_json({name: getattr(record, name) for name in _RECORD_FIELDS})


def decode_session(encoded: bytes, encoded_control: bytes) -> SessionRecord:
    """Join a session's two documents."""
    record = _decode_record(encoded)
    object.__setattr__(record, "control", _decode_control(encoded_control))  # cheaper than a copy
    return record
