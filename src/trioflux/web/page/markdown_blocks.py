"""Renders a model's Markdown block by block, as HTML that runs no script and loads nothing."""

import time
from typing import Any

import attrs
from markdown_it import MarkdownIt
from markdown_it.token import Token

from trioflux.core.errors import TooLarge
from trioflux.web.page.markdown_syntax import add_model_syntax

MAX_LENGTH = 128 * 1024
MAX_CPU_SECONDS = 1.0
# The garbage collector's pauses, which stop every thread, grow with the tokens held at once.
_MAX_TOKENS = 30_000
# One link definition can be used thousands of times, so a short text can produce huge output.
_MAX_LINK_LENGTH = 8 * MAX_LENGTH
_TIME_SLICE_SECONDS = 0.0002


@attrs.frozen
class Blocks:
    """The result of `render`. The field names are those of the response of `POST /markdown`."""

    settled: str
    """The HTML of the blocks that no further text can change."""
    settled_lines: int
    """The number of source lines in `settled`."""
    open: str
    """The HTML of the remaining blocks."""


def render(text: str, *, final: bool) -> Blocks:
    """Render Markdown as HTML. This blocks, so call it in a worker thread.

    Args:
        text: The Markdown source.
        final: Whether `text` is complete. If not, its last block is returned as `open`.

    Raises:
        TooLarge: `text` exceeds the limit on length, token count, link length or CPU time.
    """
    if len(text) > MAX_LENGTH:
        raise TooLarge(f"the text is longer than {MAX_LENGTH} characters")
    env = {"budget": _Budget()}
    tokens = _markdown.parse(text, env)
    finished_lines = text.count("\n") + text.count("\r") - text.count("\r\n")
    split_index, line_count = (
        (len(tokens), finished_lines + 1) if final else _find_open_block(tokens, finished_lines)
    )
    settled, remainder = (
        _markdown.renderer.render(part, _markdown.options, env)
        for part in (tokens[:split_index], tokens[split_index:])
    )
    return Blocks(settled, line_count, remainder)


def _find_open_block(tokens: list[Token], finished_lines: int) -> tuple[int, int]:
    """Return the token index and line number of the last block that starts on a complete line.

    A block on an incomplete line may still merge with the previous one: `2` may become `2. Two`.
    """
    for index in reversed(range(len(tokens))):
        token = tokens[index]
        if token.level == 0 and token.map and token.map[0] < finished_lines:
            return index, token.map[0]
    return 0, 0


class _Budget:
    def __init__(self) -> None:
        self.remaining_link_length = _MAX_LINK_LENGTH
        self._deadline = time.thread_time() + MAX_CPU_SECONDS
        self._slice_deadline = time.perf_counter() + _TIME_SLICE_SECONDS

    def check(self) -> None:
        if time.perf_counter() > self._slice_deadline:
            if time.thread_time() > self._deadline:
                raise TooLarge(f"the text takes more than {MAX_CPU_SECONDS:g} s to render")
            # Python takes the GIL from a busy thread only after 5 ms, and the event loop would
            # wait that long after each of its system calls.
            time.sleep(0.00002)
            self._slice_deadline = time.perf_counter() + _TIME_SLICE_SECONDS


def _check_budget(state: Any, *_: object) -> bool:
    """A rule that matches nothing, tried before all others at each step of the parser."""
    state.env["budget"].check()
    if len(state.tokens) > _MAX_TOKENS:
        raise TooLarge(f"the text has more than {_MAX_TOKENS} parts")
    return False


def _render_link_open(
    renderer: Any, tokens: list[Token], index: int, options: Any, env: Any
) -> str:
    link = tokens[index]
    link.attrs.update(target="_blank", rel="noopener noreferrer")
    html: str = renderer.renderToken(tokens, index, options, env)
    env["budget"].check()
    env["budget"].remaining_link_length -= len(html)
    if env["budget"].remaining_link_length < 0:
        raise TooLarge(f"the text's links come to more than {_MAX_LINK_LENGTH} characters")
    return html


def _render_image(renderer: Any, tokens: list[Token], index: int, options: Any, env: Any) -> str:
    """Render an image as a link. Loading it would leak any data that the model put in the URL."""
    image = tokens[index]
    link = Token("link_open", "a", 1, attrs={"href": image.attrs["src"]})
    label = Token("text", "", 0, content=image.content or "image")
    opening_tag = _render_link_open(renderer, [link], 0, options, env)
    return f"{opening_tag}{renderer.text([label], 0, options, env)}</a>"


def _render_cell_open(
    renderer: Any, tokens: list[Token], index: int, options: Any, env: Any
) -> str:
    """Render alignment as an attribute, because the page's CSP forbids inline styles."""
    env["budget"].check()
    cell = tokens[index]
    if style := cell.attrs.pop("style", None):
        cell.attrs["align"] = str(style).removeprefix("text-align:")
    return str(renderer.renderToken(tokens, index, options, env))


def _build_parser() -> MarkdownIt:
    markdown = MarkdownIt("js-default", {"html": False, "breaks": True})
    markdown.use(add_model_syntax)
    interruptible = ["paragraph", "reference", "blockquote", "list"]
    markdown.block.ruler.before("table", "budget", _check_budget, {"alt": interruptible})
    markdown.inline.ruler.before("text", "budget", _check_budget)
    markdown.add_render_rule("link_open", _render_link_open)
    markdown.add_render_rule("image", _render_image)
    markdown.add_render_rule("th_open", _render_cell_open)
    markdown.add_render_rule("td_open", _render_cell_open)
    # The parser compiles its rules on first use, which two threads must not do at once.
    markdown.parse("a", {"budget": _Budget()})
    return markdown


_markdown = _build_parser()
