"""The terminal chat's output."""

import json
import re
from typing import Any

import click

from trioflux.core import frames
from trioflux.core.frames import Frame

_MAX_RESULT_LENGTH = 500
# Control characters would let a model overwrite the screen, including a call under approval.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Screen:
    """Writes frames and status lines to standard output."""

    def __init__(self) -> None:
        self._is_mid_line = False
        self._last_type = ""

    def show_frame(self, frame: Frame) -> None:
        payload = frame.payload
        if frame.type in (frames.CONTENT, frames.REASONING):
            if frame.type != self._last_type:
                self.end_line()
            self._write_text(payload, dim=frame.type == frames.REASONING)
        elif frame.type == frames.TOOL_CALL:
            self.write_line(f"→ {format_tool_call(payload)}", fg="cyan")
        elif frame.type == frames.TOOL_RESULT:
            text = _format_value(payload["result"])
            self.write_line(f"← {text}", fg="red" if payload["is_error"] else "cyan")
        elif frame.type == frames.DATA:
            self.write_line(f"[{payload['name']}] {_format_value(payload['value'])}", dim=True)
        elif frame.type == frames.SOURCE:
            parts = ("[source]", payload.get("title"), payload["url"])
            self.write_line(" ".join(filter(None, parts)), dim=True)
        elif frame.type == frames.MESSAGE:
            self.write_line(f"[you] {_format_value(payload['content'])}", dim=True)
        elif frame.type == frames.SUBAGENT:
            return self._show_subagent_frame(payload, "  ")
        elif frame.type == frames.ERROR:
            self.write_line(f"[{payload['code']}] {payload['message']}", fg="red")
        elif frame.type == frames.DONE and payload["reason"] != "complete":
            self.write_line(f"[{payload['reason']}]", dim=True)
        else:
            return
        self._last_type = frame.type

    def write_line(self, text: str, **style: Any) -> None:
        self.end_line()
        self._write_text(text, **style)
        self.end_line()

    def end_line(self) -> None:
        if self._is_mid_line:
            click.echo()
        self._is_mid_line = False

    def _show_subagent_frame(self, wrapper: dict[str, Any], indent: str) -> None:
        """Show only calls: parallel sub-agents' text would interleave, and is their result."""
        if wrapper["type"] == frames.SUBAGENT:
            self._show_subagent_frame(wrapper["payload"], f"{indent}  ")
        elif wrapper["type"] == frames.TOOL_CALL:
            self.write_line(f"{indent}→ {format_tool_call(wrapper['payload'])}", dim=True)

    def _write_text(self, text: str, **style: Any) -> None:
        if text := _CONTROL_CHARACTERS.sub("\ufffd", text.replace("\r", "")):
            click.echo(click.style(text, **style) if any(style.values()) else text, nl=False)
            self._is_mid_line = not text.endswith("\n")


def format_tool_call(call: dict[str, Any]) -> str:
    return f"{call['name']} {json.dumps(call['arguments'], ensure_ascii=False)}"


def _format_value(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text[:_MAX_RESULT_LENGTH] + "…" * (len(text) > _MAX_RESULT_LENGTH)
