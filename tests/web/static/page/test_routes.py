"""The page's files and its Markdown route, with no browser."""

import threading

import httpx
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from support.server import open_test_server
from trioflux.core.errors import TooLarge
from trioflux.web.page import markdown, markdown_blocks
from trioflux.web.page.markdown_blocks import MAX_LENGTH, render


async def hello_agent(turn):
    await turn.emit("Hello")


async def test_static_files_are_public_and_cacheable_and_markdown_requires_a_token():
    async with (
        open_test_server(hello_agent, jwt_secret="s" * 32) as server,
        httpx.AsyncClient(base_url=server.url) as http,
    ):
        subtype_by_path = {"/": "html", "/client.js": "javascript", "/page/layout.css": "css"}
        for path, subtype in subtype_by_path.items():
            response = await http.get(path)
            assert response.headers["Content-Type"] == f"text/{subtype}; charset=utf-8"
            assert "default-src 'none'" in response.headers["Content-Security-Policy"]
            for tag in (response.headers["ETag"], "W/" + response.headers["ETag"]):
                cached_response = await http.get(path, headers={"If-None-Match": tag})
                assert (cached_response.status_code, cached_response.content) == (304, b"")
        for path in ("/page/none.js", "/page/..%2Fsdk%2Fclient.js", "/page/%00"):
            assert (await http.get(path)).status_code == 404
        assert (await http.post("/markdown", json={"text": "a"})).status_code == 401


async def test_slow_rendering_blocks_no_stream_and_queued_requests_time_out(
    monkeypatch, mock_clock
):
    release, render_started = threading.Event(), threading.Semaphore(0)

    def render_blocking(text, final):
        render_started.release()
        release.wait(20)
        return render(text, final=final)

    monkeypatch.setattr(markdown, "render", render_blocking)
    mock_clock.rate = 1
    statuses = []

    async def post_markdown(text):
        statuses.append((await http.post("/markdown", json={"text": text})).status_code)

    async with (
        open_test_server(hello_agent) as server,
        httpx.AsyncClient(base_url=server.url, timeout=None) as http,
    ):
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(post_markdown, "heavy")
                await trio.to_thread.run_sync(render_started.acquire)
            assert "Hello" in (await http.post("/chat", json={"message": "hi"})).text
            mock_clock.rate = 10  # shortens the 2 s queue timeout
            await post_markdown("one too many")
            mock_clock.rate = 1
            release.set()
        await post_markdown("a" * (MAX_LENGTH + 1))
        await post_markdown(5)
    assert statuses == [503, 200, 200, 413, 400]


@pytest.mark.parametrize(
    "text, cause",
    [
        (f"[a]: /{'x' * 60_000}\n\n{'[a]' * 100}", "links"),
        ("- a\n" * 7000, "parts"),
        ("[" * MAX_LENGTH, "to render"),
    ],
    ids=["links", "parts", "time"],
)
def test_costly_markdown_is_refused(text, cause, monkeypatch):
    monkeypatch.setattr(markdown_blocks, "MAX_CPU_SECONDS", 0.01 if cause == "to render" else 60)
    with pytest.raises(TooLarge, match=cause):
        render(text, final=True)


@pytest.mark.parametrize(
    "text, expected_html",
    [
        ("**中文：**加粗", "<strong>中文：</strong>加粗"),
        ("这是**「重要」**的", "这是<strong>「重要」</strong>的"),
        ("See https://example.com/a_b_c.", 'href="https://example.com/a_b_c"'),
        ("setup.py", "<p>setup.py</p>"),
        ("- [x] a", 'type="checkbox" checked'),
        ("|a|\n|-|\n|x<br>y|", "<td>x<br>\ny</td>"),
        ("`<br>` <br onclick=a>", "<code>&lt;br&gt;</code> &lt;br onclick=a&gt;"),
        (r"\(a_1 *b* <\) \[x^2\] \[1\]", r"\(a_1 *b* &lt;\) \[x^2\] [1]"),
    ],
)
def test_syntax_that_models_write_is_rendered(text, expected_html):
    assert expected_html in render(text, final=True).settled


LINES = ["", "", "text", "1. a", "2. b", "- c", "  more", "    code", "```", "> q", "# h", "#tag"]
LINES += ["---", "===", "| a | b |", "|---|---|"]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.sampled_from(LINES), max_size=10), st.sampled_from(["\n", "\r\n"]))
def test_incremental_rendering_matches_a_full_render(lines, newline):
    text, html, pending_text = newline.join(lines), "", ""
    for character in text:
        pending_text += character
        blocks = render(pending_text, final=False)
        html += blocks.settled
        pending_text = "".join(pending_text.splitlines(keepends=True)[blocks.settled_lines :])
    assert html + render(pending_text, final=True).settled == render(text, final=True).settled
