"""Converts a function's parameters to a JSON Schema and a validator, using pydantic."""

import dis
import inspect
import logging
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, get_type_hints

import docstring_parser
import msgspec
import pydantic
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ErrorDetails, to_jsonable_python

from trioflux.agents.tools.base import Arguments
from trioflux.agents.tools.booleans import find_boolean_for_number
from trioflux.core.encoding import encode_json
from trioflux.core.errors import ConfigError, InvalidRequest
from trioflux.core.messages import ToolCall
from trioflux.session.turn import Turn

logger = logging.getLogger("trioflux")

_CONFIG = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
_MAX_REPORTED_ERRORS = 10


class _UntitledSchemaGenerator(GenerateJsonSchema):
    """Omits titles, which repeat the field names and add tokens to every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    """The name, description, schema and validator of a function tool."""

    def __init__(self, function: Callable[..., Any]) -> None:
        source = function.func if isinstance(function, partial) else function
        self.name: str = getattr(source, "__name__", type(source).__name__)
        if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            raise ConfigError(f"the tool {self.name} must return its result, not yield it")
        docstring = docstring_parser.parse(inspect.getdoc(source) or "")
        self.description = (docstring.description or "").strip()
        self.parameters: list[str] = []
        self.turn_parameters: list[str] = []
        self.call_parameters: list[str] = []
        descriptions = {parameter.arg_name: parameter.description for parameter in docstring.params}
        # Keywords bound by a partial, such as a database, are hidden from the model.
        bound_keywords = function.keywords if isinstance(function, partial) else {}
        try:
            annotated = source if inspect.isroutine(source) else type(source).__call__
            hints = get_type_hints(annotated, localns={"Turn": Turn}, include_extras=True)
            fields: dict[str, Any] = {}
            for parameter in inspect.signature(function).parameters.values():
                if parameter.name not in bound_keywords:
                    fields |= self._build_field(parameter, hints, descriptions.get(parameter.name))
            self._model = pydantic.create_model(self.name, __config__=_CONFIG, **fields)
            self.schema = self._model.model_json_schema(schema_generator=_UntitledSchemaGenerator)
        except (NameError, pydantic.PydanticUserError) as error:
            cause = str(error).splitlines()[0].partition(". ")[0]
            raise ConfigError(f"the tool {self.name} has an unusable type hint: {cause}") from error
        del self.schema["title"]

    def _build_field(
        self, parameter: inspect.Parameter, hints: dict[str, Any], description: str | None
    ) -> dict[str, Any]:
        name = parameter.name
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(f"the tool {self.name} must take {name!r} as one named argument")
        hint = hints.get(name, Turn if name == "turn" else Any)
        if hint in (Turn, Turn | None):
            self.turn_parameters.append(name)
            return {}
        if hint in (ToolCall, ToolCall | None):
            self.call_parameters.append(name)
            return {}
        self.parameters.append(name)
        # The name is an alias, because pydantic reserves names such as `schema`.
        field_info = (
            pydantic.Field(alias=name, description=description)
            if description
            else pydantic.Field(alias=name)
        )
        default = ... if parameter.default is parameter.empty else parameter.default
        return {f"field_{name}": (Annotated[hint, field_info], default)}

    def check(self, arguments: Arguments) -> Arguments:
        """Return `arguments` converted to the annotated types, or raise `InvalidRequest`."""
        if path := find_boolean_for_number(arguments, self.schema, self.schema):
            problem = f"{_format_path(path)}: Input should be a number, not a boolean"
            raise InvalidRequest(f"bad arguments: {problem}")
        try:
            values = self._model.model_validate_json(encode_json(arguments))
        except pydantic.ValidationError as error:
            problems = "; ".join(
                f"{_format_path(problem['loc'])}: {self._describe_error(problem)}"
                for problem in error.errors(include_url=False)[:_MAX_REPORTED_ERRORS]
            )
            raise InvalidRequest(f"bad arguments: {problems}") from None
        return {name: getattr(values, f"field_{name}") for name in self.parameters}

    def _describe_error(self, problem: ErrorDetails) -> str:
        cause = problem.get("ctx", {}).get("error")
        if isinstance(cause, BaseException) and not _is_raised_by_validator(cause):
            logger.error("a validator of the tool %r failed", self.name, exc_info=cause)
            return "Input is not valid"
        return problem["msg"]

    @staticmethod
    def convert_result(result: Any) -> Any:
        """Convert models, dataclasses and dates in `result` to JSON types, where possible."""
        try:
            return to_jsonable_python(result, fallback=msgspec.to_builtins)
        except (TypeError, ValueError):
            return result


def _format_path(path: tuple[str | int, ...]) -> str:
    return ".".join(map(str, path))[:100]


def _is_raised_by_validator(error: BaseException) -> bool:
    """Return whether `error` comes from a `raise` or `assert` in the validator's own body.

    That is how pydantic validators report errors. The text of an exception from a function
    that the validator called, such as a database driver's, may hold secrets.
    """
    traceback = error.__traceback__
    if traceback is None or traceback.tb_next is not None:
        return False
    return traceback.tb_frame.f_code.co_code[traceback.tb_lasti] == dis.opmap["RAISE_VARARGS"]
