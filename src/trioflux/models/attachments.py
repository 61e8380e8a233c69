"""Resolving attachment ids to the text, images and documents of a prompt."""

import logging
from collections.abc import Awaitable, Callable, Sequence

from trioflux.core.errors import NotFound, TurnError
from trioflux.core.files import is_file_id
from trioflux.core.messages import Message
from trioflux.models.files import convert_file
from trioflux.models.prompt import Attachment
from trioflux.session.turn import Turn

AttachmentLoader = Callable[[str, Turn], Awaitable[Attachment]]

logger = logging.getLogger("trioflux")

_UNAVAILABLE_NOTE = "(An attachment was here, and is no longer available.)"


async def load_attachments(
    turn: Turn, messages: Sequence[Message], loader: AttachmentLoader | None
) -> dict[str, Attachment]:
    """Return the attachments of `messages` by id, calling `loader` once per id.

    With no `loader`, the ids must be those of uploaded files.

    An earlier turn's attachment that fails to load becomes a note, so that it cannot block the
    session. Raises `TurnError` if one of `turn.attachment_ids` fails to load.
    """
    attachments: dict[str, Attachment] = {}
    for id in dict.fromkeys(id for message in messages for id in message.attachment_ids):
        try:
            attachments[id] = await _load_attachment(turn, id, loader)
        except TurnError:
            if id in turn.attachment_ids:
                raise
            attachments[id] = _UNAVAILABLE_NOTE
    return attachments


async def _load_attachment(turn: Turn, id: str, loader: AttachmentLoader | None) -> Attachment:
    if loader is None and not is_file_id(id):
        raise TurnError(
            "this agent takes no attachments other than uploaded files:"
            " it has no `attachments` function"
        )
    try:
        attachment = await (loader(id, turn) if loader else convert_file(await turn.read_file(id)))
        if not isinstance(attachment, Attachment):
            raise TypeError(
                f"expected text, an Image or a Document, not {type(attachment).__name__}"
            )
    except TurnError as error:
        raise TurnError(error.message) from error  # a subclass would change the frame's code
    except Exception as error:
        if not isinstance(error, NotFound):  # a user may delete an uploaded file
            logger.exception("the attachment %r failed to load in turn %r", id, turn.id)
        raise TurnError(f"the attachment {id!r} could not be loaded") from error
    return attachment
