"""Assembling tool calls from fragments whose indexes and ids may be missing or repeated."""

from collections.abc import Callable
from typing import Any

import attrs
import msgspec
from msgspec import Struct

from trioflux.core.encoding import encode_json

# Much longer than any valid name. The limit keeps concatenating name fragments linear.
_MAX_NAME_CHARACTERS = 1024
# Each check parses all the arguments so far. The limit keeps assembling a call linear.
_MAX_COMPLETENESS_CHECKS = 64


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class CallFragment(Struct, gc=False):
    """An entry of a delta's `tool_calls`."""

    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: dict[str, Any] | None = None


@attrs.define
class PartialCall:
    """The fragments of one call so far."""

    id: str = ""
    name: str = ""
    arguments: bytearray = attrs.Factory(bytearray)
    extra: dict[str, Any] | None = None
    is_name_repeated: bool = False
    _check_count: int = 0

    def has_complete_arguments(self) -> bool:
        """Return whether `arguments` is a whole JSON object."""
        if not self.arguments[-16:].rstrip().endswith(b"}"):
            return False
        self._check_count += 1
        if self._check_count > _MAX_COMPLETENESS_CHECKS:
            return False
        try:
            msgspec.json.decode(bytes(self.arguments), type=msgspec.Raw)
        except msgspec.DecodeError:
            return False
        return True


class CallAssembler:
    """Collects the `calls` of one reply, and invokes `count_call` before it adds each."""

    def __init__(self, count_call: Callable[[], None]) -> None:
        self.calls: list[PartialCall] = []
        self._count_call = count_call
        self._calls_by_index: dict[int | None, PartialCall] = {}
        self._calls_by_id: dict[tuple[int | None, str], PartialCall] = {}

    def add_fragment(self, fragment: CallFragment) -> None:
        """Add `fragment` to the call that it continues, or to a new call."""
        function = fragment.function or _Function()
        name, arguments = function.name or "", function.arguments or ""
        data = arguments.encode() if isinstance(arguments, str) else encode_json(arguments)
        if not (name or data or fragment.id or fragment.extra_content):
            return
        call = self._find_call(fragment, name) or self._create_call(fragment)
        if name == call.name:
            call.is_name_repeated = bool(name)
        elif name:
            call.name = (call.name + name)[:_MAX_NAME_CHARACTERS]
        if data.lstrip().startswith(b"{") and call.has_complete_arguments():
            call, data = self._handle_second_object(call, fragment, data)
        if data:
            call.arguments += data
            call.is_name_repeated = False
        call.id = call.id or fragment.id or ""
        call.extra = fragment.extra_content or call.extra
        self._calls_by_index[fragment.index] = call
        if call.id:
            self._calls_by_id[fragment.index, call.id] = call

    def _find_call(self, fragment: CallFragment, name: str) -> PartialCall | None:
        call = self._calls_by_id.get((fragment.index, fragment.id or ""))
        call = call or self._calls_by_index.get(fragment.index)
        if call is None:
            # Some servers omit or increment the index after a call's first fragment.
            is_continuation = self.calls and not name and fragment.id in (None, "")
            if is_continuation and not self.calls[-1].has_complete_arguments():
                return self.calls[-1]
            return None
        has_different_id = fragment.id and call.id and fragment.id != call.id
        if name and call.name and (has_different_id or (name != call.name and call.arguments)):
            return None
        if has_different_id and call.has_complete_arguments() and not fragment.function:
            return None  # the id precedes the name
        return call

    def _handle_second_object(
        self, call: PartialCall, fragment: CallFragment, data: bytes
    ) -> tuple[PartialCall, bytes]:
        """Return the call and the data to append, when `data` follows a whole JSON object."""
        is_placeholder = b"".join(call.arguments.split()) == b"{}"
        is_duplicate = data.strip() in (b"{}", call.arguments.strip())
        if call.is_name_repeated and not (call.id and (is_placeholder or is_duplicate)):
            new_call = self._create_call(fragment)
            new_call.id, new_call.name = call.id, call.name
            return new_call, data
        if is_placeholder:
            call.arguments.clear()
            return call, data
        return call, b"" if is_duplicate else data

    def _create_call(self, fragment: CallFragment) -> PartialCall:
        self._count_call()
        self.calls.append(call := PartialCall(fragment.id or ""))
        return call
