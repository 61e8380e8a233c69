"""Finds what refers to a process's large objects, to explain a leak."""

import gc
import sys
import types

_MIN_BYTES = 256 * 1024
_MAX_OBJECTS = 10
_MAX_DEPTH = 12


def describe_large_objects() -> list[str]:
    """Return a line for each of the largest objects, with a chain of its referrers.

    It undoes `gc.freeze()`, since a frozen cycle can be the referrer.
    """
    gc.collect()
    gc.disable()
    gc.unfreeze()
    try:
        return _describe_heap()
    finally:
        gc.enable()


def _describe_heap() -> list[str]:
    objects = {id(item): item for item in gc.get_objects()}
    pending = list(objects.values())
    referrer_ids: dict[int, list[int]] = {}
    # Strings count toward their container's size, so that a list of many small tokens is found.
    sizes: dict[int, int] = {}
    while pending:
        current = pending.pop()
        sizes[id(current)] = sys.getsizeof(current, 0)
        for referent in gc.get_referents(current):
            referrer_ids.setdefault(id(referent), []).append(id(current))
            if isinstance(referent, str | bytes) and len(referent) < _MIN_BYTES:
                sizes[id(current)] += len(referent)
            elif id(referent) not in objects:
                objects[id(referent)] = referent
                pending.append(referent)

    lines = []
    for object_id in sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MAX_OBJECTS]:
        if sizes[object_id] >= _MIN_BYTES:
            chain = [object_id]
            while len(chain) < _MAX_DEPTH and (
                unseen := [item for item in referrer_ids.get(chain[-1], ()) if item not in chain]
            ):
                chain.append(unseen[0])
            names = " <- ".join(_describe_object(objects[item]) for item in chain)
            lines.append(f"{sizes[object_id] >> 10} KiB: {names}")
    return lines


def _describe_object(value: object) -> str:
    frame = value.cr_frame if isinstance(value, types.CoroutineType) else value
    if isinstance(frame, types.FrameType):
        return f"{frame.f_code.co_qualname} ({frame.f_code.co_filename}:{frame.f_lineno})"
    return type(value).__qualname__
