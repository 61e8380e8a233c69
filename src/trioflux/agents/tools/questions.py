"""`trioflux.ask_user`: a client tool with which the model asks the user a question."""

import msgspec

from trioflux.agents.tools.base import Tool, create_struct_check


class _Question(msgspec.Struct, forbid_unknown_fields=True):
    question: str
    choices: list[str] | None = None


ask_user = Tool(
    "ask_user",
    "Ask the user a question, and wait for the answer. Use it when you cannot continue.",
    {
        "type": "object",
        "properties": {
            "question": {"type": "string"},
            "choices": {
                "type": "array",
                "items": {"type": "string"},
                "description": "Answers to choose from. Omit it for a free-text answer.",
            },
        },
        "required": ["question"],
        "additionalProperties": False,
    },
    run=None,
    check=create_struct_check(_Question),
)
