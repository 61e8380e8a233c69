"""The content of messages, as every API needs it."""

from trioflux.core.messages import Message
from trioflux.models.prompt import Attachment, Document, Prompt


def get_user_parts(message: Message, prompt: Prompt) -> str | list[Attachment]:
    """Return the attachments and the text of `message`, as one string if all are text."""
    if not message.attachment_ids:
        return message.content
    parts = [prompt.attachments[id] for id in message.attachment_ids]
    parts += [message.content] if message.content else []
    texts = [part for part in parts if isinstance(part, str)]
    # Text-only servers may reject a list.
    return "\n\n".join(texts) if len(texts) == len(parts) else parts


def encode_file_fields(document: Document) -> dict[str, str]:
    """Return the `filename` and `file_data` with which OpenAI's APIs take `document`."""
    data_url = f"data:{document.media_type};base64,{document.base64}"
    return {"filename": document.name or "document.pdf", "file_data": data_url}


def is_blank(text: str) -> bool:
    """Return whether `text` is empty or only white space, which several providers reject."""
    return not text or text.isspace()
