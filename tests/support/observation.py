"""Observing a runtime from a test."""

import trio


async def collect_frames(stream):
    async with stream as reader:
        return [frame async for frame in reader]


def get_payloads(frames, type="content"):
    return [frame.payload for frame in frames if frame.type == type]


def get_event_ids(frames):
    return [int(frame.event_id) for frame in frames]


def get_terminal_reason(frames):
    """Return how the turn ended, after checking that only the last frame is terminal."""
    assert [frame.is_terminal for frame in frames] == [False] * (len(frames) - 1) + [True]
    last = frames[-1]
    return last.payload.get("reason") or last.payload.get("code") or last.type


def get_all_tasks():
    def get_subtree(task):
        children = (child for nursery in task.child_nurseries for child in nursery.child_tasks)
        return {task}.union(*map(get_subtree, children))

    return get_subtree(trio.lowlevel.current_root_task())


async def wait_until(condition, seconds=30):
    """Poll `condition`, for a change that has no event to wait on."""
    with trio.fail_after(seconds):
        while not condition():
            await trio.sleep(0.005)


async def wait_until_stable(value):
    """Wait until the non-zero result of `value()` stops changing, and return it."""
    with trio.fail_after(30):
        before = None
        while not (now := value()) or now != before:
            before = now
            await trio.sleep(0.25)
    return now
