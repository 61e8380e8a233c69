"""`@trioflux.tool`: a tool from a function's type hints and docstring."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Literal, ParamSpec, Protocol, TypeVar, get_args, overload

import attrs

from trioflux.agents.asyncio.bridge import run_in_asyncio
from trioflux.agents.tools.base import DEFAULT_TIMEOUT_SECONDS, Arguments, Tool
from trioflux.agents.tools.threads import run_in_thread
from trioflux.core.errors import ConfigError
from trioflux.core.messages import ToolCall
from trioflux.session.turn import Turn

P = ParamSpec("P")
R = TypeVar("R")
RunsOn = Literal["trio", "asyncio", "client"]


@attrs.frozen(kw_only=True)
class FunctionTool(Tool, Generic[P, R]):
    """A tool that is also callable as the function that it wraps."""

    function: Callable[P, R] = attrs.field(repr=False)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> FunctionTool[P, R]: ...


@overload
def tool(
    function: Callable[P, R],
    /,
    *,
    name: str | None = ...,
    description: str | None = ...,
    needs_approval: bool | Callable[..., Any] = ...,
    timeout_seconds: float = ...,
    idempotent: bool = ...,
    runs_on: RunsOn = ...,
) -> FunctionTool[P, R]: ...


@overload
def tool(
    *,
    name: str | None = ...,
    description: str | None = ...,
    needs_approval: bool | Callable[..., Any] = ...,
    timeout_seconds: float = ...,
    idempotent: bool = ...,
    runs_on: RunsOn = ...,
) -> _Decorator: ...


def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    needs_approval: bool | Callable[..., Any] = False,
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    idempotent: bool = False,
    runs_on: RunsOn = "trio",
) -> Any:
    """Build a tool from the type hints and docstring of a function. Usable as a decorator.

    Args:
        function: An async function, or a synchronous one, which runs in a thread. A parameter
            of type `Turn` or `ToolCall` receives the current one, and is hidden from the model.
        name: The tool's name. Defaults to the function's name.
        description: The tool's description. Defaults to that of the docstring.
        needs_approval: Whether a call requires approval, or a predicate of the validated
            arguments. It takes them by name, as in `lambda amount: amount > 100`, or as one dict.
        timeout_seconds: The time limit per call.
        idempotent: Whether a call that a crash cut off runs again, with the same
            `call.idempotency_key`. Otherwise its status is `unknown`.
        runs_on: `trio`; `asyncio`, for the runtime's shared asyncio loop; or `client`, which ends
            the turn with an interrupt for the client to answer, and never calls `function`.

    Returns:
        A `Tool` that is still callable as `function`, or a decorator if `function` is omitted.

    Raises:
        ConfigError: If the signature of `function` has no JSON Schema, or an option is invalid.
    """
    if runs_on not in get_args(RunsOn):
        raise ConfigError(f"runs_on must be one of {get_args(RunsOn)}, not {runs_on!r}")

    def decorate(function: Callable[..., Any]) -> FunctionTool[..., Any]:
        from trioflux.agents.tools.signatures import Signature  # pydantic is slow to import

        if not callable(function):
            raise ConfigError(
                f"@trioflux.tool expects a function, not {function!r}; pass options by keyword"
            )
        signature = Signature(function)
        is_async = inspect.iscoroutinefunction(function)
        if runs_on == "asyncio" and not is_async:
            raise ConfigError(f"the tool {signature.name} runs on asyncio, so it must be async")

        async def run(turn: Turn, arguments: Arguments, call: ToolCall | None = None) -> Any:
            async def call_function(turn: Turn) -> Any:
                hidden = dict.fromkeys(signature.turn_parameters, turn)
                keywords = arguments | hidden | dict.fromkeys(signature.call_parameters, call)
                return await _call_function(partial(function, **keywords))

            if runs_on == "asyncio":
                return signature.convert_result(await run_in_asyncio(turn, call_function))
            return signature.convert_result(await call_function(turn))

        return FunctionTool(
            name or signature.name,
            signature.description if description is None else description,
            signature.schema,
            run=None if runs_on == "client" else run,
            takes_call=True,
            check=signature.check,
            needs_approval=(
                _adapt_approval_predicate(needs_approval, signature.name, signature.parameters)
                if callable(needs_approval)
                else needs_approval
            ),
            timeout_seconds=timeout_seconds,
            idempotent=idempotent,
            runs_in_thread=not is_async,
            function=function,
        )

    return decorate if function is None else decorate(function)


async def _call_function(call: Callable[[], Any]) -> Any:
    if inspect.iscoroutinefunction(call):
        return await call()
    result = await run_in_thread(call)
    return await result if inspect.isawaitable(result) else result


def _adapt_approval_predicate(
    predicate: Callable[..., Any], tool_name: str, parameter_names: list[str]
) -> Callable[[Arguments], Any]:
    parameters = inspect.signature(predicate).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return lambda arguments: predicate(**arguments)
    requested_names = [
        parameter.name for parameter in parameters if parameter.name in parameter_names
    ]
    unknown_names = [
        parameter.name
        for parameter in parameters
        if parameter.name not in parameter_names and parameter.default is parameter.empty
    ]
    if not unknown_names:
        return lambda arguments: predicate(**{name: arguments[name] for name in requested_names})
    if len(unknown_names) == 1 and not requested_names:
        return predicate
    raise ConfigError(
        f"needs_approval has the parameter {unknown_names[0]!r}, which {tool_name} does not have"
    )
