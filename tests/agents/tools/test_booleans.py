"""A JSON boolean is not a number, at any depth of a tool's arguments."""

import dataclasses
import enum
from typing import Annotated, Any, Literal

import pydantic
import pytest

from trioflux import InvalidRequest, tool


class Line(pydantic.BaseModel):
    amount: float = pydantic.Field(alias="sum")
    is_paid: bool = False
    children: list["Line"] = []


@dataclasses.dataclass
class Flag:
    enabled: bool


class Level(enum.IntEnum):
    LOW = 1


class Count(pydantic.BaseModel):
    kind: Literal["count"]
    value: int


class Switch(pydantic.BaseModel):
    kind: Literal["switch"]
    value: bool


Tagged = Annotated[Count | Switch, pydantic.Field(discriminator="kind")]


def check_value(hint, value):
    def function(x: hint): ...

    return tool(function).check({"x": value})["x"]


@pytest.mark.parametrize(
    ("hint", "value", "path"),
    [
        (float, True, "x"),
        (int | None, False, "x"),
        (int | str, True, "x"),
        (Literal[1, 2], True, "x"),
        (Literal[1, "a"], True, "x"),
        (Level, True, "x"),
        (list[int], [1, True], "x.1"),
        (set[int], [True], "x.0"),
        (tuple[bool, int], [True, True], "x.1"),
        (dict[str, float], {"a": True}, "x.a"),
        (Line, {"sum": 1, "children": [{"sum": True}]}, "x.children.0.sum"),
        (Flag | Line, {"sum": True}, "x.sum"),
        (Tagged, {"kind": "count", "value": True}, "x.value"),
    ],
)
def test_a_boolean_for_a_number_is_refused(hint, value, path):
    with pytest.raises(InvalidRequest, match=f" {path}: Input should be a number"):
        check_value(hint, value)


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (int, "5", 5),
        (float, 5, 5.0),
        (bool, "true", True),
        (int | bool, True, True),
        (Any, [True], [True]),
        (dict, {"a": True}, {"a": True}),
        (list[int] | list[bool], [True], [True]),
        (Line, {"sum": "5", "is_paid": True}, Line(sum=5, is_paid=True)),
        (Tagged, {"kind": "switch", "value": True}, Switch(kind="switch", value=True)),
    ],
)
def test_other_conversions_and_real_booleans_are_accepted(hint, value, expected):
    assert repr(check_value(hint, value)) == repr(expected)
