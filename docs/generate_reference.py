"""Writes docs/reference.md from the docstrings of the names in each public module's `__all__`."""

import re
from collections.abc import Iterator
from pathlib import Path

import griffe

DOCS_DIRECTORY = Path(__file__).resolve().parent
MODULES = ["", ".web", ".client", ".testing", ".models", ".stores", ".stores.redis"]
HEADER = "# API reference\n\nGenerated from the docstrings by `python docs/generate_reference.py`."


def format_signature(name: str, member: griffe.Object) -> str:
    if member.is_class and "__init__" in member.members:
        parameters, suffix = member["__init__"].parameters, ""
    elif member.is_function:
        parameters, suffix = member.parameters, f" -> {member.returns}" if member.returns else ""
        name = f"async {name}" if "async" in member.labels else name
    elif member.is_class:
        return f"class {name}" + (f"({', '.join(map(str, member.bases))})" if member.bases else "")
    else:
        return f"{name}: {member.annotation}" if member.annotation else name
    parts: list[str] = []
    for parameter in parameters:
        kind = parameter.kind
        if kind is kind.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        prefix = {kind.var_positional: "*", kind.var_keyword: "**"}.get(kind, "")
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        default = f" = {parameter.default}" if parameter.default and not prefix else ""
        if parameter.name not in ("self", "cls"):
            parts.append(f"{prefix}{parameter.name}{annotation}{default}")
    return f"{name}({', '.join(parts)}){suffix}"


def render_docstring(member: griffe.Object) -> Iterator[str]:
    for section in member.docstring.parse("google", warnings=False) if member.docstring else ():
        if isinstance(section.value, str):
            yield section.value
        elif isinstance(section.value, list):
            yield f"{section.kind.value.capitalize()}:"
            yield "\n".join(map(format_item, section.value))
        else:
            yield f"{section.title}: {section.value.description}"


def format_item(item: griffe.DocstringElement) -> str:
    label = item.annotation if isinstance(item, griffe.DocstringRaise) else item.name
    description = re.sub(r"\s+", " ", item.description)
    return f"- `{label}`: {description}" if label else f"- {description}"


def render_member(name: str, member: griffe.Object) -> Iterator[str]:
    yield f"### `{name}`"
    yield f"`{format_signature(name, member)}`"
    yield from render_docstring(member)
    children = [child for child in member.members.values() if not child.name.startswith("_")]
    fields = [child for child in children if child.is_attribute and not child.docstring]
    if declared := [
        field for field in fields if "class-attribute" in field.labels or field.annotation
    ]:
        yield "Fields: " + ", ".join(f"`{format_signature(f.name, f)}`" for f in declared)
    for child in children:
        if child not in fields:
            yield f"#### `{format_signature(f'{member.name}.{child.name}', child)}`"
            yield from render_docstring(child)


def render_reference() -> str:
    package = griffe.load("trioflux", search_paths=[DOCS_DIRECTORY.parent / "src"])
    blocks = [HEADER]
    for suffix in MODULES:
        module = package[suffix[1:]] if suffix else package
        blocks += [f"## `{module.path}`", *render_docstring(module)]
        for name in sorted(map(str, module.exports), key=str.lower):
            member = module[name]
            target = member.final_target if member.is_alias else member
            blocks += render_member(f"{module.path}.{name}", target)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    (DOCS_DIRECTORY / "reference.md").write_text(render_reference())
