"""The nodes' agent. It records each turn and tool call in a journal file that survives a kill."""

import ctypes
import gc
import json
import sys
from pathlib import Path

import trio

from chaos.referrers import describe_large_objects
from support.observation import get_all_tasks
from trioflux import ToolCall, Turn, resumable

JOURNAL_FILENAME = "journal"


class _HeapInfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES.split()]


def build_token(turn_id: str, index: int, size: int = 0) -> str:
    return f"{turn_id}/{index} ".ljust(size)


@resumable
async def agent(turn: Turn) -> None:
    """Handle a message `KIND TOKENS SIZE`: emit the tokens, then perform the action for KIND."""
    if turn.content == "resource_counts":
        return await turn.emit(json.dumps(_collect_resource_counts()))
    if turn.content == "referrers":
        return await turn.emit("\n".join(describe_large_objects()))
    _append_to_journal(f"attempt {turn.id} {turn.attempt}")
    kind, token_count, size = (turn.content or "decision 0 0").split()
    for index in range(int(token_count)):
        await turn.emit(build_token(turn.id, index, int(size)))
        if not int(size):
            await trio.sleep(0.01)
    if kind == "hang":
        await trio.sleep_forever()
    if kind in ("tool", "approval"):
        await turn.end_step([ToolCall(f"call-{turn.id}", "charge", {})], defer=True)
    for call in turn.open_calls:
        if kind == "approval":
            await turn.interrupt(call)
        await turn.start_call(call)
        _append_to_journal(f"tool {call.id}")
        await trio.sleep(0.1)
        await turn.add_result(call, "charged")


def _collect_resource_counts() -> dict[str, int]:
    gc.collect()
    counts = {"tasks": len(get_all_tasks()), "blocks": sys.getallocatedblocks()}
    # "blocks" counts small objects. Large objects appear in glibc's allocated bytes, which, unlike
    # resident memory, exclude freed pages that the allocator retains.
    if mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None):
        mallinfo.restype = _HeapInfo
        heap = mallinfo()
        counts["heap KiB"] = (heap.uordblks + heap.hblkhd) >> 10
    return counts


def _append_to_journal(line: str) -> None:
    with Path(JOURNAL_FILENAME).open("a") as journal:
        journal.write(f"{line}\n")
