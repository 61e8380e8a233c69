"""The tool interface that function tools, MCP tools and custom tools share."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, Protocol, runtime_checkable

import attrs
import msgspec

from trioflux.core.errors import ConfigError, InvalidRequest
from trioflux.core.messages import ResultStatus
from trioflux.models.prompt import ToolSpec
from trioflux.tasks.resources import Resources

Arguments = dict[str, Any]
DEFAULT_TIMEOUT_SECONDS = 120.0
MAX_NAME_LENGTH = 64


class ToolError(Exception):
    """Raised by a tool to send its message to the model and the client as an error result."""

    result_status: ClassVar[ResultStatus] = "error"


class ToolNotRunError(ToolError):
    """The call was refused, or was never delivered to the code that implements the tool."""

    result_status = "not_run"


class ToolOutcomeUnknownError(ToolError):
    """The call started, and may or may not have taken effect."""

    result_status = "unknown"


@attrs.frozen(kw_only=True)
class Tool(ToolSpec):
    """A tool defined by a JSON Schema. `@trioflux.tool` builds one from a function.

    Args:
        name: 1 to 64 letters, digits, `_` or `-`.
        description: The description that the model receives.
        parameters: The JSON Schema of the arguments.
        run: An async function of the turn and the validated arguments. It returns any JSON.
            With None, the client runs the tool.
        takes_call: Whether `run` takes the `ToolCall` as a third argument.
        check: Validates the model's arguments, and returns those that are passed to
            `needs_approval` and `run`. It raises `InvalidRequest` if they are invalid.
        needs_approval: Whether a call requires approval, or a predicate of the arguments.
        timeout_seconds: The time limit per call.
        idempotent: Whether a call that a crash cut off runs again, with the same
            `call.idempotency_key`. Otherwise its status is `unknown`.
        prepare: An async function of the runtime's resources, which is called at start-up.

    Raises:
        ConfigError: If `name` is invalid, `timeout_seconds` is not positive, or a tool that the
            client runs has `needs_approval`.
    """

    run: Callable[..., Awaitable[Any]] | None = attrs.field(repr=False)
    takes_call: bool = attrs.field(default=False, repr=False)
    check: Callable[[Arguments], Arguments] = attrs.field(default=dict, repr=False)
    needs_approval: bool | Callable[[Arguments], bool | Awaitable[bool]] = False
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
    idempotent: bool = False
    prepare: Callable[[Resources], Awaitable[None]] | None = attrs.field(default=None, repr=False)
    # Set by `@trioflux.tool`: the call does not start until one of the tool threads is free.
    runs_in_thread: bool = attrs.field(default=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]+", self.name) or len(self.name) > MAX_NAME_LENGTH:
            raise ConfigError(
                f"a tool name must be 1 to 64 letters, digits, _ or -, not {self.name!r}"
            )
        if not self.timeout_seconds > 0:
            raise ConfigError(
                f"timeout_seconds of the tool {self.name!r} must be positive,"
                f" not {self.timeout_seconds}"
            )
        if self.run is None and self.needs_approval:
            raise ConfigError(
                f"the tool {self.name!r} runs on the client, so it cannot have needs_approval:"
                " confirm the call in the client"
            )


def create_struct_check(struct_type: type[msgspec.Struct]) -> Callable[[Arguments], Arguments]:
    """Return a `Tool.check` that validates the arguments as `struct_type`."""

    def check_arguments(arguments: Arguments) -> Arguments:
        try:
            return msgspec.structs.asdict(msgspec.convert(arguments, struct_type))
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"bad arguments: {error}") from None

    return check_arguments


@runtime_checkable
class ToolSource(Protocol):
    """A provider of tools that are discovered at run time, such as an MCP server."""

    async def tools(self, resources: Resources) -> Sequence[Tool]:
        """Return the tools. Called at start-up and per turn: cache connections in `resources`."""
