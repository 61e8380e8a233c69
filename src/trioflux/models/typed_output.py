"""Validating a reply's text against a Pydantic model."""

import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import attrs
from pydantic_core import ValidationError

from trioflux.core.messages import Message
from trioflux.models.continuation import ReplyBuilder
from trioflux.models.errors import InvalidOutput
from trioflux.models.prompt import Reply

if TYPE_CHECKING:
    from pydantic import BaseModel

_MAX_LISTED_ERRORS = 10
# Servers that ignore the schema often return the JSON in a Markdown code block.
_CODE_BLOCK_PATTERN = re.compile(r"```\w*\s(.*)```", re.DOTALL)


def get_output_schema(output_type: "type[BaseModel]") -> dict[str, Any]:
    """Return the JSON Schema of `output_type`. Raises `TypeError` unless it is a Pydantic model."""
    if not (isinstance(output_type, type) and hasattr(output_type, "model_json_schema")):
        raise TypeError(f"output_type must be a Pydantic model class, not {output_type!r}")
    return output_type.model_json_schema()


def parse_output(reply: Reply, output_type: "type[BaseModel] | None") -> Reply:
    """Return `reply` with its `output`, unless another call follows. Raises `ValidationError`."""
    if output_type is None or reply.calls or reply.finish == "paused":
        return reply
    code_block = _CODE_BLOCK_PATTERN.fullmatch(reply.text.strip())
    output = output_type.model_validate_json(code_block[1] if code_block else reply.text)
    return attrs.evolve(reply, output=output)


async def generate_typed_reply(
    generate: Callable[[], Awaitable[Reply]], builder: ReplyBuilder, output_type: "type[BaseModel]"
) -> Reply:
    """Return a valid reply from `generate`, with one retry, and only then emit its text.

    Raises `InvalidOutput` if the second reply is invalid too.
    """
    if builder.text:  # an earlier attempt emitted it, so it is whole
        try:
            return parse_output(Reply(builder.text), output_type)
        except ValidationError:  # it preceded tool calls, which were not stored
            pass
    reply = await generate()
    try:
        reply = parse_output(reply, output_type)
    except ValidationError as error:
        correction = (
            f"That reply does not match the JSON schema: {_describe_errors(error)}."
            " Reply again, with only the corrected JSON."
        )
        builder.extra_messages = [
            Message("assistant", reply.text.strip() or "(No answer was given.)"),
            Message("user", correction),
        ]
        reply = await generate()
        try:
            reply = parse_output(reply, output_type)
        except ValidationError as second_error:
            cause = "it was cut off at the token limit" if reply.finish == "length" else None
            raise InvalidOutput(
                f"the model's reply is not a valid {output_type.__name__}, also after a retry:"
                f" {cause or _describe_errors(second_error)}"
            ) from None
    if reply.text:
        await builder.output.emit([(False, reply.text)])
    return reply


def _describe_errors(error: ValidationError) -> str:
    return "; ".join(
        f"{'.'.join(map(str, details['loc'])) or 'the reply'}: {details['msg']}"
        for details in error.errors()[:_MAX_LISTED_ERRORS]
    )
