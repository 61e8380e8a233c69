"""The chat page's rendering, accessibility and authentication."""

import re

import httpx
import pytest
from playwright.sync_api import expect
from quart_trio import QuartTrio

from support.browser import open_context
from support.chat_page import ChatPage
from support.server import serve_app
from support.threaded_server import enter_in_thread
from support.upstream import Call, Error, Think, ThreadSafeEvent
from trioflux.web import create_blueprint
from trioflux.web.auth import mint_token
from trioflux.web.page.markdown_blocks import render
from trioflux.web.settings import Settings

DOCUMENT = """# Title

Some **bold** text, `code` and a [link][site].

1. One

2. Two
   - nested

```python
def f():

    return "<b>"
```

| left | right |
|:--|--:|
| 第一 | 😀 |

Setext
---

[site]: https://example.com/
"""
# Returns an element's tags and text, without the wrappers that the page adds to code blocks.
GET_OUTLINE_SCRIPT = """(root) => [...root.querySelectorAll(":not(.code, .bar, button)")]
    .map((node) => [node.tagName, node.children.length ? "" : node.textContent])"""


def split_chunks(text, size):
    return [text[offset : offset + size] for offset in range(0, len(text), size)]


def test_streamed_markdown_matches_a_full_render(start_server, open_chat):
    gate = ThreadSafeEvent()
    head, tail = DOCUMENT.split('    return "')
    delayed_steps = [step for chunk in split_chunks(head, 4) for step in (chunk, 0.02)]
    chat = open_chat(
        start_server([*delayed_steps, gate, '    return "', *split_chunks(tail, 3)]).url
    )
    console_messages = []
    chat.page.on("console", lambda message: console_messages.append(message.text))
    chat.send("hi")
    expect(chat.answers.locator("pre code.language-python")).to_contain_text("def f():")
    expect(chat.answers.locator("strong")).to_have_text("bold")
    gate.set()
    expect(chat.answers.get_by_role("link")).to_have_attribute("href", "https://example.com/")
    expect(chat.answers.locator(".draft")).to_have_count(0)
    expected_element = chat.page.evaluate_handle(
        "(innerHTML) => Object.assign(document.createElement('div'), {innerHTML})",
        render(DOCUMENT, final=True).settled,
    )
    assert chat.answers.evaluate(GET_OUTLINE_SCRIPT) == expected_element.evaluate(
        GET_OUTLINE_SCRIPT
    )
    assert not console_messages


def test_untrusted_text_runs_no_script_and_loads_no_resource(start_server, open_chat):
    other = start_server()  # simulates another origin
    markup = (
        f'<script>window.ran = 1</script><img src="{other.url}/a" onerror="window.ran = 1">\n\n'
        f"![b]({other.url}/b) [c](javascript:window.ran=1)\n\n```<img/src=x>\nd\n```"
    )
    server = start_server([Think(markup), markup, Call("look_up", {"order": markup})], "end")
    chat = open_chat(server.url)
    loaded_urls = []
    chat.page.on("response", lambda response: loaded_urls.append(response.url))
    chat.send(markup)
    expect(chat.answers.last).to_have_text("end")
    expect(chat.answers.get_by_role("link")).to_have_text([f"{other.url}/a", "b"])
    expect(chat.page.locator("#pane :is(script, img), #chats :is(script, img)")).to_have_count(0)

    # The Content-Security-Policy also blocks markup that is inserted directly.
    blocked = chat.page.evaluate(
        """(html) => new Promise((resolve) => {
          const seen = new Set();
          document.addEventListener("securitypolicyviolation", (event) => {
            if (seen.add(event.effectiveDirective).size === 2) resolve([...seen].sort());
          });
          document.body.insertAdjacentHTML("beforeend", html);
        })""",
        markup,
    )
    assert blocked == ["img-src", "script-src-attr"]
    assert chat.page.evaluate("window.ran") is None
    assert all(url.startswith(server.url + "/") for url in loaded_urls)


def test_long_answer_sends_and_renders_each_complete_block_once(start_server, open_chat):
    gate = ThreadSafeEvent()
    tokens = [f"w{index} " if index % 50 else f"\n\n**w{index}** " for index in range(20_000)]
    delayed_steps = [step for group in split_chunks(tokens[200:], 200) for step in (*group, 0.02)]
    chat = open_chat(start_server([*tokens[:200], gate, *delayed_steps]).url)
    sent_texts = []
    chat.page.on(
        "request",
        lambda request: (
            "/markdown" in request.url and sent_texts.append(request.post_data_json["text"])
        ),
    )
    chat.send("hi")
    expect(chat.answers.locator("strong")).to_have_count(4)
    first = chat.answers.locator("p").first.element_handle()
    gate.set()
    expect(chat.answers.locator("strong")).to_have_count(400)
    expect(chat.answers.locator(".draft")).to_have_count(0)
    assert re.findall(r"w(\d+)", chat.answers.text_content()) == list(map(str, range(20_000)))
    assert first.evaluate("(paragraph) => paragraph.isConnected")
    assert sum(map(len, sent_texts)) < 2 * len("".join(tokens))
    expect(chat.get_button("Retry")).to_be_in_viewport()


def test_a_block_too_long_to_render_is_shown_plain_and_whole(start_server, open_chat):
    text = "**a**\n\nb\n\n" + "word " * 40_000 + "END"
    chat = open_chat(start_server(split_chunks(text, 20_000)).url)
    chat.send("hi")
    chat.expect_ready()
    expect(chat.answers.locator("strong")).to_have_text("a")
    expect(chat.answers).to_contain_text("END")
    assert chat.answers.text_content().count("word") == 40_000


def test_scrolling_up_disables_automatic_scrolling(start_server, open_chat):
    gate = ThreadSafeEvent()
    chat = open_chat(
        start_server(["line\n\n" * 100, "middle", gate, "\n\nline" * 50, "\n\nlast"]).url
    )
    chat.send("hi")
    expect(chat.answers.get_by_text("middle", exact=True)).to_be_in_viewport()
    chat.page.get_by_role("region", name="Conversation").press("Home")
    expect(chat.user_messages).to_be_in_viewport()
    gate.set()
    expect(chat.answers.get_by_text("last", exact=True)).to_be_attached()
    expect(chat.user_messages).to_be_in_viewport()


def test_reasoning_is_collapsed_and_usage_is_displayed(start_server, open_chat):
    chat = open_chat(start_server([Think("pondering"), "an", " answer"]).url)
    chat.send("hi")
    expected_pattern = re.compile(r"^first token in \d+ ms · 10 in, 3 out tokens$")
    expect(chat.page.locator(".facts")).to_have_text(expected_pattern)
    expect(chat.page.get_by_text("pondering")).to_be_hidden()
    chat.page.get_by_text("Reasoning").click()
    expect(chat.page.get_by_text("pondering")).to_be_visible()


def test_retry_replaces_a_failed_answer(start_server, open_chat):
    server = start_server(["half", Error("boom")], "whole")
    chat = open_chat(server.url)
    chat.send("hi")
    expect(chat.page.locator(".turn > .problem")).to_contain_text("The model failed")
    chat.expect_answers("half")
    chat.get_button("Retry").click()
    chat.expect_answers("whole")
    expect(chat.user_messages).to_have_text(["hi"])
    assert server.model.requests[1].json["messages"] == [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize("status, seconds", [(429, 15), (500, 10)])
def test_failed_send_shows_the_error_and_is_retried(start_server, open_chat, status, seconds):
    chat = open_chat(start_server("Hello").url)
    chat.page.clock.install(time=0)
    chat.page.clock.pause_at(60)
    error_body = {"error": {"code": "x", "message": "the cause"}}
    chat.page.route(
        "**/stream", lambda route: route.fulfill(status=status, json=error_body), times=1
    )
    chat.send("hi")
    expect(chat.page.locator("#notice")).to_contain_text(f"The cause Retrying in {seconds} s")
    chat.page.clock.fast_forward(seconds * 1000)
    chat.page.clock.resume()
    chat.expect_answers("Hello")
    expect(chat.page.locator("#notice")).to_be_hidden()


def test_rejected_message_is_restored_to_the_input(start_server, open_chat):
    chat = open_chat(start_server(max_body_bytes=200).url)
    chat.send("long " * 100)
    expect(chat.page.locator("#notice")).to_contain_text("size limit")
    expect(chat.message_input).to_have_value("long " * 100)
    expect(chat.user_messages).to_have_count(0)


def test_the_list_opens_and_deletes_sessions(start_server, open_chat):
    chat = open_chat(start_server("one", "two").url)
    chat.send("first")
    chat.expect_answers("one")
    chat.page.get_by_role("link", name="New chat").click()
    expect(chat.user_messages).to_have_count(0)
    chat.send("second")
    expect(chat.session_items).to_have_text(["second", "first"])
    chat.session_items.get_by_role("link", name="first").click()
    chat.expect_answers("one")
    other = open_chat(chat.page.url)
    other.expect_answers("one")
    chat.page.on("dialog", lambda dialog: dialog.accept())
    chat.session_items.last.hover()
    chat.get_button("Delete first").click()
    expect(chat.session_items).to_have_text(["second"])
    expect(other.page.locator("#notice")).to_contain_text("no longer exists")


def test_session_list_and_history_are_paginated(start_server, open_chat):
    server = start_server("new")
    history = [
        {"role": role, "content": str(index)}
        for index in range(110)
        for role in ("user", "assistant")
    ]
    with httpx.Client(base_url=server.url) as http:
        ids = [http.post("/sessions", json={"history": history}).json()["id"] for _ in range(51)]
    chat = open_chat(f"{server.url}/#{ids[0]}")
    expect(chat.user_messages).to_have_count(100)
    chat.get_button("Show earlier messages").click()
    expect(chat.user_messages).to_have_count(110)
    expect(chat.page.locator(".draft")).to_have_count(0)
    expect(chat.user_messages.nth(10)).to_be_in_viewport()
    chat.send("110")
    expect(chat.answers.last).to_have_text("new")
    expect(chat.user_messages).to_have_text([str(index) for index in range(111)])
    expect(chat.session_items).to_have_count(50)
    chat.get_button("Show more").click()
    expect(chat.session_items).to_have_count(51)


def test_keyboard_navigation_and_screen_reader_announcements(start_server, open_chat):
    server = start_server(
        ["slow", ThreadSafeEvent()], Call("refund", {"order": "A1", "amount": 1}), "**Sent** back"
    )
    chat = open_chat(server.url)
    keyboard, live_region = chat.page.keyboard, chat.page.locator("[aria-live=polite]")
    expect(chat.message_input).to_be_focused()
    for key in ("a", "Shift+Enter", "b", "Enter"):
        keyboard.press(key)
    chat.expect_answers("slow")
    assert chat.user_messages.text_content() == "a\nb"
    expect(chat.page.get_by_role("article")).to_have_attribute("aria-busy", "true")
    keyboard.press("Escape")
    server.model.requests[0].closed.wait_sync()
    for key in ("c", "Enter"):
        keyboard.press(key)
    expect(live_region).to_contain_text("Allow refund to run?")
    for _ in range(5):
        keyboard.press("Shift+Tab")
    expect(chat.get_button("Approve")).to_be_focused()
    keyboard.press("Enter")
    expect(live_region).to_have_text("Sent back")
    expect(chat.message_input).to_be_focused()
    unnamed = r"- (button|link|textbox)(:|$)"
    assert not re.search(unnamed, chat.page.locator("body").aria_snapshot(), re.MULTILINE)


def test_enter_during_composition_does_not_send(start_server, open_chat, context):
    server = start_server("好")
    chat = open_chat(server.url)
    expect(chat.message_input).to_be_focused()
    devtools = context.new_cdp_session(chat.page)
    devtools.send("Input.imeSetComposition", {"text": "ni", "selectionStart": 2, "selectionEnd": 2})
    devtools.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter"})
    devtools.send("Input.insertText", {"text": "你好"})
    chat.message_input.dispatch_event(
        "keydown", {"key": "Enter", "keyCode": 229}
    )  # as Safari sends it
    expect(chat.message_input).to_have_value("你好")
    chat.message_input.press("Enter")
    chat.expect_answers("好")
    expect(chat.user_messages).to_have_text(["你好"])


def test_mobile_layout_in_dark_mode(start_server, browser):
    server = start_server(f"{'x' * 300}\n\n```\n{'wide ' * 100}\n```")
    phone = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}
    with open_context(browser, color_scheme="dark", **phone) as context:
        chat = ChatPage(context, server.url)
        chat.send("y" * 200)
        expect(chat.answers.locator("pre")).to_be_visible()
        for selector in ("html", "#scroller"):
            assert chat.page.locator(selector).evaluate("(element) => element.scrollWidth") <= 360
        chat.expect_ready()
        assert chat.page.evaluate("document.documentElement.scrollHeight") == 700
        expect(chat.page.locator("body")).to_have_css("background-color", "rgb(22, 25, 28)")
        expect(chat.session_items).to_have_count(0)
        chat.get_button("Chats").tap()
        expect(chat.session_items).to_have_count(1)
        chat.page.get_by_role("link", name="New chat").tap()
        expect(chat.session_items).to_have_count(0)


def test_token_is_requested_stored_and_cleared(start_server, open_chat):
    secret = "s" * 32
    chat = open_chat(start_server("**Hello**", jwt_secret=secret).url)
    dialog = chat.page.get_by_role("dialog")
    for token in ("wrong", f" Bearer {mint_token(Settings(jwt_secret=secret), 'ann', 600)} "):
        dialog.get_by_label("Token", exact=True).fill(token)
        chat.get_button("Sign in").click()
        if token == "wrong":
            expect(dialog.get_by_role("alert")).to_contain_text("token")
    expect(dialog).to_be_hidden()
    chat.send("hi")
    expect(chat.answers.locator("strong")).to_have_text("Hello")
    chat.page.reload()
    chat.expect_answers("Hello")
    chat.get_button("Sign out").click()
    expect(dialog).to_be_visible()
    expect(chat.answers).to_have_count(0)


def test_the_page_works_under_a_prefix_and_needs_no_other_host(open_chat, context, exit_stack):
    async def agent(turn):
        await turn.emit("**Hello**")

    app = QuartTrio(__name__)
    app.register_blueprint(create_blueprint(agent, store="memory"), url_prefix="/my/agent")
    base = exit_stack.enter_context(enter_in_thread(serve_app(app))).url + "/my/agent"
    urls = []
    context.on("request", lambda request: urls.append(request.url))
    chat = open_chat(base)
    chat.send("hi")
    expect(chat.answers.locator("strong")).to_have_text("Hello")
    assert all(url.startswith(base) for url in urls)
