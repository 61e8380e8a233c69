"""`@trioflux.tool`: schemas, checks and results."""

import dataclasses
import datetime
import enum
import functools
import subprocess
import sys
from typing import Annotated, Literal

import attrs
import pydantic
import pytest

import trioflux
from trioflux import ConfigError, InvalidRequest, Turn
from trioflux.testing import Call, ScriptedModel, run_agent


class Size(enum.Enum):
    SMALL = "s"


class Address(pydantic.BaseModel):
    city: str


@trioflux.tool
async def ship(
    turn: Turn,
    to: Address,
    day: datetime.date,
    count: Annotated[int, pydantic.Field(ge=1, description="How many.")] = 1,
    size: Size = Size.SMALL,
    speed: Literal["slow", "fast"] = "slow",
    weight: float | None = None,
):
    """Ship a parcel.

    It leaves the same day.

    Args:
        day: When it should arrive.
    """


def run_tool(tool, arguments=None, **options):
    agent = trioflux.ModelAgent(ScriptedModel(Call(tool.name, arguments or {}), "ok"), tools=[tool])
    [payload] = run_agent(agent, "hi", **options)[0].payloads("turn.tool_result")
    assert not payload["is_error"], payload
    return payload["result"]


def test_schema_is_built_from_hints_and_docstring():
    schema = ship.parameters
    assert (ship.name, ship.description) == ("ship", "Ship a parcel.\n\nIt leaves the same day.")
    assert list(schema["properties"]) == ["to", "day", "count", "size", "speed", "weight"]
    assert (schema["required"], schema["additionalProperties"]) == (["to", "day"], False)
    day = {"type": "string", "format": "date", "description": "When it should arrive."}
    count = {"type": "integer", "minimum": 1, "default": 1, "description": "How many."}
    assert (schema["properties"]["day"], schema["properties"]["count"]) == (day, count)


def test_arguments_are_converted_to_annotated_types():
    values = ship.check({"to": {"city": "Oslo"}, "day": "2027-01-05", "count": "2", "size": "s"})
    expected = [Address(city="Oslo"), datetime.date(2027, 1, 5), 2, Size.SMALL, "slow", None]
    assert list(values.values()) == expected


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"to": {}}, "to.city: Field required"),
        ({"count": 0}, "count: Input should be greater"),
        ({"speed": "warp"}, "'slow' or 'fast'"),
        ({"weight": "NaN"}, "weight: Input should be a finite number"),
        ({"turn": "mine"}, "turn: Extra inputs"),
    ],
)
def test_validation_error_names_the_argument(change, expected):
    with pytest.raises(InvalidRequest, match=expected):
        ship.check({"to": {"city": "Oslo"}, "day": "2027-01-05", **change})


def test_parameter_names_reserved_by_pydantic():
    @trioflux.tool(name="odd", description="Mine.")
    def function(schema: str, model_config: int, _private: bool = False):
        """:param schema: Which one."""
        return [schema, model_config, _private]

    assert (function.name, function.description) == ("odd", "Mine.")
    assert function.parameters["properties"]["schema"]["description"] == "Which one."
    assert run_tool(function, {"schema": "a", "model_config": 1}) == ["a", 1, False]


async def test_tool_is_callable_as_its_function():
    @trioflux.tool
    async def double(n: int) -> int:
        return 2 * n

    assert await double(4) == 8


def test_methods_partials_objects_and_decorated_functions():
    async def scale(n: int, by: int, turn: "Turn"):
        return n * by

    class Scaler:
        def method(self, n: int):
            return n * 3

        async def __call__(self, n: int):
            return n * 3

    @functools.wraps(Scaler().__call__)
    def decorated(**arguments):
        return Scaler()(**arguments)

    for function in (functools.partial(scale, by=3), Scaler().method, Scaler(), decorated):
        tool = trioflux.tool(function)
        assert tool.parameters["properties"] == {"n": {"type": "integer"}}
        assert run_tool(tool, {"n": 2}) == 6


def test_common_result_types_are_converted_to_json():
    point = dataclasses.make_dataclass("Point", ["x"])(1)
    pair = attrs.make_class("Pair", ["a"])(2)
    tool = trioflux.tool(
        lambda: [Address(city="Oslo"), point, pair, datetime.date(2027, 1, 5), None], name="f"
    )
    assert run_tool(tool) == [{"city": "Oslo"}, {"x": 1}, {"a": 2}, "2027-01-05", None]


def take_variadic(*values: int): ...
def take_unknown_hint(value: "Missing"): ...  # noqa: F821
def take_unusable_hint(value: subprocess.Popen): ...
def yield_result():
    yield


@pytest.mark.parametrize(
    ("function", "options", "expected"),
    [
        (take_variadic, {}, "one named argument"),
        (take_unknown_hint, {}, "'Missing' is not defined"),
        (take_unusable_hint, {}, "Popen"),
        (yield_result, {}, "not yield"),
        ("a name", {}, "by keyword"),
        (lambda: 1, {}, "tool name"),
        (lambda a: 1, {"name": "f", "timeout_seconds": 0}, "timeout_seconds"),
        (lambda a: 1, {"name": "f", "needs_approval": lambda a, b: True}, "has the parameter 'b'"),
    ],
)
def test_invalid_tool_definition_raises_config_error(function, options, expected):
    with pytest.raises(ConfigError, match=expected):
        trioflux.tool(function, **options)


def test_pydantic_is_imported_only_for_a_tool():
    code = "import sys, trioflux; trioflux.ModelAgent; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
