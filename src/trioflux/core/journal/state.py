"""Changes to a session's state, and the part of it that clients see."""

from typing import Any

from trioflux.core.encoding import encode_json

State = dict[str, Any]
EMPTY_STATE = b"{}"


def get_visible_state(state: State) -> State:
    return {key: value for key, value in state.items() if not key.startswith("_")}


def compute_changes(old: State, new: State) -> tuple[State, list[str]]:
    """Return the top-level keys that were set, with their values, and those that were deleted."""
    updated = {
        key: value
        for key, value in new.items()
        if key not in old or encode_json(old[key]) != encode_json(value)  # since 1 == True
    }
    return updated, [key for key in old if key not in new]


def apply_changes(state: State, updated: State, deleted_keys: list[str]) -> None:
    """Change containers in place, because the agent may hold a reference to one."""
    for key in deleted_keys:
        state.pop(key, None)
    for key, value in updated.items():
        current = state.get(key)
        if isinstance(current, dict) and isinstance(value, dict):
            apply_changes(current, value, [name for name in current if name not in value])
        elif isinstance(current, list) and isinstance(value, list):
            current[:] = value
        else:
            state[key] = value
