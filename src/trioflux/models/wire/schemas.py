"""Rewriting valid JSON Schemas into the subsets that providers accept.

A constraint that a provider rejects moves into the description. The caller still validates
against the original schema.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import msgspec

from trioflux.core.encoding import encode_json

Json = dict[str, Any]

_COMBINATORS = ("anyOf", "oneOf", "allOf")
_SUBSCHEMA_KEYWORDS = (*_COMBINATORS, "items", "prefixItems", "additionalProperties")
_SCHEMA_MAP_KEYWORDS = ("properties", "$defs", "definitions")
_STRICT_KEYWORDS = {
    *("type", "title", "description", "enum", "const", "anyOf", "items", "$ref"),
    *("required", "additionalProperties", *_SCHEMA_MAP_KEYWORDS),
}


class _NotStrictError(Exception):
    """The schema permits values that strict decoding cannot express."""


def normalize_schema(schema: Json) -> Json:
    """Return the object schema `schema` in a form that providers accept. Do not mutate it."""
    return _normalize_encoded_schema(encode_json(schema))


def build_strict_schema(schema: Json) -> Json | None:
    """Return `schema` for constrained decoding, or None if it has a free-form object or value."""
    if schema.get("type", "object") != "object" or schema.keys() & _COMBINATORS:
        return None
    try:
        strict_schema: Json = _map_schemas(normalize_schema(schema), _make_node_strict)
    except _NotStrictError:
        return None
    return strict_schema


def build_schema_format(schema: Json) -> Json:
    """Return the `name`, `schema` and `strict` fields with which OpenAI's APIs take `schema`."""
    strict_schema = build_strict_schema(schema)
    return {
        "name": "output",
        "schema": strict_schema or _map_schemas(schema, _normalize_node),
        "strict": strict_schema is not None,
    }


def append_schema_instruction(system: str | None, schema: Json) -> str:
    """Return `system` with an instruction to follow `schema`, for a server that cannot take it."""
    instruction = f"Reply with only JSON that matches this schema: {encode_json(schema).decode()}"
    return f"{system}\n\n{instruction}" if system else instruction


@lru_cache(maxsize=1024)
def _normalize_encoded_schema(encoded: bytes) -> Json:
    source = msgspec.json.decode(encoded)
    root = _resolve_reference(source, source)
    # Providers require a plain object at the root.
    for keyword in _COMBINATORS:
        for branch in _get_schemas(root, keyword):
            properties = _resolve_reference(branch, source).get("properties")
            if isinstance(properties, dict) and isinstance(root.get("properties", {}), dict):
                root["properties"] = properties | root.get("properties", {})
    _move_to_description(root, (*_COMBINATORS, "enum", "const", "not"))
    root |= {"type": "object", "properties": root.get("properties") or {}}
    normalized: Json = _map_schemas(root, _normalize_node)
    return normalized


def _get_schemas(node: Json, keyword: str) -> list[Json]:
    value = node.get(keyword)
    return [child for child in value if isinstance(child, dict)] if isinstance(value, list) else []


def _resolve_reference(node: Json, root: Json) -> Json:
    """Return a copy of `node`, with the target of its `$ref` inlined if that is in `root`."""
    target: Any = root if str(node.get("$ref")).startswith("#/") else None
    for name in str(node.get("$ref")).split("/")[1:]:
        target = target.get(name) if isinstance(target, dict) else None
    if not isinstance(target, dict):
        return dict(node)
    return target | {keyword: value for keyword, value in node.items() if keyword != "$ref"}


def _map_schemas(node: Any, rewrite: Callable[[Json], None]) -> Any:
    """Return a copy of `node`, with `rewrite` applied to each subschema, innermost first."""
    if isinstance(node, list):
        return [_map_schemas(child, rewrite) for child in node]
    if not isinstance(node, dict):
        return node
    node = dict(node)
    for keyword, value in node.items():
        if keyword in _SUBSCHEMA_KEYWORDS:
            node[keyword] = _map_schemas(value, rewrite)
        elif keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            node[keyword] = {name: _map_schemas(child, rewrite) for name, child in value.items()}
    rewrite(node)
    return node


def _has_type(node: Json, name: str) -> bool:
    declared = node.get("type")
    return name in declared if isinstance(declared, list) else declared == name


def _normalize_node(node: Json) -> None:
    if _has_type(node, "object") and not isinstance(node.get("properties"), dict):
        node["properties"] = {}
    if isinstance(node.get("items"), list):  # a tuple before draft 2020-12
        node["prefixItems"] = node.pop("items")
    if "prefixItems" in node:
        members = [*_get_schemas(node, "prefixItems"), node.get("items")]
        unique = list({encode_json(m): m for m in members if isinstance(m, dict)}.values())
        if len(unique) > 1:
            _move_to_description(node, ["prefixItems"])
            node["items"] = {"anyOf": unique}
        else:
            del node["prefixItems"]
            node["items"] = unique[0] if unique else {}
    if _has_type(node, "array") and not isinstance(node.get("items"), dict):
        node["items"] = {}


def _make_node_strict(node: Json) -> None:
    if "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")
    if not node.keys() & {"type", "anyOf", "$ref", "enum", "const"}:
        raise _NotStrictError
    if _has_type(node, "object"):
        if node.get("additionalProperties", not node["properties"]) is not False:
            raise _NotStrictError
        node |= {"additionalProperties": False, "required": list(node["properties"])}
    _move_to_description(node, [keyword for keyword in node if keyword not in _STRICT_KEYWORDS])
    if "$ref" in node and len(node) > 1:  # `$ref` may have no siblings
        node["anyOf"] = [{"$ref": node.pop("$ref")}]


def _move_to_description(node: Json, keywords: Iterable[str]) -> None:
    if moved := {keyword: node.pop(keyword) for keyword in keywords if keyword in node}:
        node["description"] = f"{node.get('description', '')} {encode_json(moved).decode()}".strip()
