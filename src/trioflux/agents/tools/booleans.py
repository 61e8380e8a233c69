"""Finds JSON booleans where a schema expects numbers, which pydantic would convert to 0 or 1."""

from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]
Path = tuple[str | int, ...]

_NUMERIC_TYPES = ("integer", "number")


def find_boolean_for_number(value: Any, schema: Any, root: Schema) -> Path | None:
    """Return the path of the first boolean in `value` where `schema` expects a number, or None.

    `root` is the schema that contains the `$defs`.
    """
    if not isinstance(value, bool | dict | list):
        return None
    first_path = None
    for branch in _iter_branches(schema, root):
        if _matches_shape(value, branch):
            if (path := _search_branch(value, branch, root)) is None:
                return None
            first_path = first_path or path
    return first_path


def _iter_branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """Yield the members of a union, or else `schema` itself, with references resolved."""
    if not isinstance(schema, dict):
        yield {}
    elif "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        yield from _iter_branches(root.get("$defs", {}).get(name), root)
    elif members := schema.get("anyOf") or schema.get("oneOf"):
        for member in members:
            yield from _iter_branches(member, root)
    else:
        yield schema


def _matches_shape(value: bool | dict[str, Any] | list[Any], schema: Schema) -> bool:
    if isinstance(value, bool):
        return schema.get("type") in (None, "boolean", *_NUMERIC_TYPES)
    if isinstance(value, list):
        return schema.get("type") in (None, "array")
    return (
        schema.get("type") in (None, "object")
        and all(name in value for name in schema.get("required", ()))
        and all(
            value.get(name, field["const"]) == field["const"]
            for name, field in schema.get("properties", {}).items()
            if isinstance(field, dict) and isinstance(field.get("const"), str)  # a discriminator
        )
    )


def _search_branch(
    value: bool | dict[str, Any] | list[Any], schema: Schema, root: Schema
) -> Path | None:
    if isinstance(value, bool):
        is_excluded = "enum" in schema and not any(member is value for member in schema["enum"])
        return () if is_excluded or schema.get("type") in _NUMERIC_TYPES else None
    children: Iterator[tuple[str | int, Any]]
    declared: dict[str | int, Any]
    if isinstance(value, list):
        children = enumerate(value)
        declared, default = dict(enumerate(schema.get("prefixItems", ()))), schema.get("items")
    else:
        children = iter(value.items())
        patterns = schema.get("patternProperties", {}).values()
        declared = schema.get("properties", {})
        default = next(iter(patterns), schema.get("additionalProperties"))
    for key, child in children:
        if (path := find_boolean_for_number(child, declared.get(key, default), root)) is not None:
            return (key, *path)
    return None
