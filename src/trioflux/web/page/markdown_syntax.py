"""Syntax that models write and CommonMark lacks, as a markdown-it plugin."""

import re
import unicodedata

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis

_LINE_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)
# `\[1\]` is an escaped bracket, so display math must contain an operator or start with a space.
_MATH = re.compile(
    r"\\\(.{1,2000}?\\\)|\$\$.{1,2000}?\$\$|\\\[(?=\s|[^\]]{0,200}(?:[_^=+]|\\\w)).{1,2000}?\\\]",
    re.DOTALL,
)


def add_model_syntax(markdown: MarkdownIt) -> None:
    """Add bare URLs, task lists, `<br>`, verbatim TeX and CJK emphasis to `markdown`."""
    markdown.options.update({"linkify": True, "tasklists": True})
    # The inline rule links URLs that have a scheme. The core rule would also link `setup.py`.
    markdown.core.ruler.disable("linkify")
    markdown.inline.ruler.before("escape", "math", _parse_math)
    markdown.inline.ruler.before("autolink", "line_break", _parse_line_break)
    markdown.inline.ruler.at("emphasis", _parse_emphasis)


def _parse_math(state: StateInline, silent: bool) -> bool:
    """Keep TeX as it was written, with its backslashes, underscores and asterisks."""
    if not (match := _MATH.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("text", "", 0).content = match[0]
    state.pos = match.end()
    return True


def _parse_line_break(state: StateInline, silent: bool) -> bool:
    if not (match := _LINE_BREAK.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("hardbreak", "br", 0)
    state.pos = match.end()
    return True


def _parse_emphasis(state: StateInline, silent: bool) -> bool:
    """Ignore punctuation next to asterisks in CJK text, which has no spaces between words."""
    start = state.pos
    if not emphasis.tokenize(state, silent):
        return False
    before = state.src[start - 1] if start else " "
    after = state.src[state.pos] if state.pos < state.posMax else " "
    is_cjk = any(unicodedata.east_asian_width(side) in ("W", "F") for side in (before, after))
    if is_cjk and state.src[start] == "*":
        for delimiter in state.delimiters[start - state.pos :]:
            delimiter.open, delimiter.close = not after.isspace(), not before.isspace()
    return True
