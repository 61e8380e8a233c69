"""Compares the frames that clients received with the Redis log, and that with the agent output."""

from collections import Counter
from itertools import pairwise

import attrs

from chaos.agent import build_token
from trioflux import Frame

VIOLATIONS = (
    "frames lost",
    "frames repeated",
    "frames reordered",
    "frames altered",
    "turns without exactly one terminal frame",
    "turns whose text is not in the history",
    "turns with an unexpected terminal frame",
    "attempts run twice",
    "tools run twice",
    "unexpected responses",
    "leaks",
)


@attrs.define
class TurnObservation:
    """The parameters of a turn, and the frames that each of its readers received."""

    id: str
    kind: str
    tokens: int = 0
    size: int = 0
    stopped: bool = False
    received_frames: list[list[Frame]] = attrs.Factory(list)


def audit_session(
    turns: list[TurnObservation], log: list[Frame], history: list[dict]
) -> Counter[str]:
    """Return counts of turns, frames and violations for one session's `log` and `history`."""
    counts = _compare_ids(_get_event_ids(log), range(1, len(log) + 1))
    frames_by_turn: list[list[Frame]] = [[]]
    for frame in log:
        frames_by_turn[-1].append(frame)
        if frame.is_terminal:
            frames_by_turn.append([])
    has_unterminated_turn = bool(frames_by_turn.pop())
    counts["turns without exactly one terminal frame"] += (
        abs(len(frames_by_turn) - len(turns)) or has_unterminated_turn
    )
    for turn, frames in zip(turns, frames_by_turn, strict=False):
        messages = [message for message in history if message.get("turn_id") == turn.id]
        counts += _audit_turn(turn, frames, messages)
    return counts


def audit_journal(lines: list[str]) -> Counter[str]:
    """Return counts of the attempts and tool calls in the journal `lines`, and of repeated ones."""
    counts: Counter[str] = Counter()
    for line, run_count in Counter(lines).items():
        counts[f"{line.split()[0]}s run"] += 1
        counts[f"{line.split()[0]}s run twice"] += run_count - 1
    return counts


def _audit_turn(turn: TurnObservation, frames: list[Frame], messages: list[dict]) -> Counter[str]:
    terminal_reason = (
        frames[-1].payload.get("reason") or frames[-1].payload.get("code") or frames[-1].type
    )
    counts = Counter({"turns": 1, "frames": len(frames), f"ended as {terminal_reason}": 1})
    counts["continued turns"] += "attempts" in frames[-1].payload
    by_id = {frame.event_id: frame for frame in frames}
    for received in turn.received_frames:
        counts += _compare_ids(_get_event_ids(received), _get_event_ids(frames))
        counts["frames altered"] += sum(by_id.get(frame.event_id) != frame for frame in received)

    texts = [frame.payload for frame in frames if frame.type == "content"]
    counts["frames altered"] += sum(
        text != build_token(turn.id, index, turn.size) for index, text in enumerate(texts)
    )
    history_text = "".join(
        message["content"] for message in messages if message["role"] == "assistant"
    )
    counts["turns whose text is not in the history"] += history_text != "".join(texts)
    if terminal_reason == ("interrupt" if turn.kind == "approval" else "complete"):
        counts["frames lost"] += turn.tokens - len(texts)
    elif terminal_reason != "store_error" and not (turn.stopped and terminal_reason == "stopped"):
        counts["turns with an unexpected terminal frame"] += 1
    return counts


def _compare_ids(received: list[int], expected: list[int] | range) -> Counter[str]:
    return Counter(
        {
            "frames lost": len(set(expected) - set(received)),
            "frames repeated": len(received) - len(set(received)),
            "frames reordered": sum(later < earlier for earlier, later in pairwise(received)),
        }
    )


def _get_event_ids(frames: list[Frame]) -> list[int]:
    return [int(frame.event_id or 0) for frame in frames]
