"""Converting a turn's history to LangChain messages."""

import base64
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from trioflux.agents.frameworks.turns import read_attachments
from trioflux.core.files import File
from trioflux.models.history import filter_prompt_messages
from trioflux.session.turn import Turn

# In `provider_state`: the fields of the original message, whose signatures a provider needs back.
MESSAGE_KEY = "langchain"
MESSAGE_FIELDS = {"content", "additional_kwargs", "response_metadata", "name"}
# The id prefix of a call that represents an interrupt, and that no model made.
QUESTION_ID_PREFIX = "langgraph_interrupt_"


async def convert_history(turn: Turn) -> list[BaseMessage]:
    """Return `turn.messages` as a graph's input."""
    history: list[BaseMessage] = []
    for index, message in enumerate(filter_prompt_messages(turn.messages)):
        fields: dict[str, Any] = {"content": message.content, "id": f"{turn.id}-{index}"}
        if message.role == "user":
            if files := await read_attachments(turn, message):
                text_block = {"type": "text", "text": message.content}
                fields["content"] = [text_block, *map(_convert_file, files)]
            history.append(HumanMessage(**fields))
        elif message.role == "assistant":
            fields |= (message.provider_state or {}).get(MESSAGE_KEY, {})
            calls = [
                {"id": call.id, "name": call.name, "args": call.arguments}
                for call in message.tool_calls
                if not call.id.startswith(QUESTION_ID_PREFIX)
            ]
            if calls or message.content:
                history.append(AIMessage(**fields, tool_calls=calls))
        elif not str(message.tool_call_id).startswith(QUESTION_ID_PREFIX):
            fields |= {"tool_call_id": message.tool_call_id, "name": message.name}
            history.append(ToolMessage(**fields, status="error" if message.is_error else "success"))
    return history


def _convert_file(file: File) -> dict[str, Any]:
    if file.media_type.startswith("text/"):
        return {"type": "text", "text": file.decode(errors="replace")}
    block = {"base64": base64.b64encode(file).decode(), "mime_type": file.media_type}
    if file.media_type.startswith("image/"):
        return block | {"type": "image"}
    return {**block, "type": "file", "extras": {"filename": file.name}}
