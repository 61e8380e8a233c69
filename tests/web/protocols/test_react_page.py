"""The docs' `useChat` page and an assistant-ui page, in Chromium, on a different origin."""

import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from support.browser import open_browser, open_context
from support.docs import read_code_blocks
from support.server import ServerProcess
from support.upstream import Call, ThreadSafeEvent, open_threaded_model_server

WORDS = [f"词{number} " for number in range(200)]


@contextmanager
def serve_directory(directory):
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def environment(node, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("pages")
    with (
        serve_directory(output_directory) as origin,
        open_threaded_model_server() as model,
        ServerProcess(
            *("--model", "m", "--base-url", model.url, "--allow-origin", origin),
            *("--tools", "trioflux.examples.support"),
        ) as server,
        open_browser() as browser,
    ):
        [component] = read_code_blocks("docs/ai-sdk.md", "jsx")
        assistant_ui = Path(__file__).with_name("assistant-ui.jsx").read_text()
        pages = [("6", "6", component), ("7", "7", component), ("assistant-ui", "7", assistant_ui)]
        for name, version, source in pages:
            code = source.replace("http://127.0.0.1:8000", server.url).encode()
            command = [node, "bundle.js", version, output_directory / f"{name}.js"]
            subprocess.run(command, input=code, cwd=Path(__file__).parent, check=True)
            html = f'<meta charset="utf-8"><main></main><script src="{name}.js"></script>'
            (output_directory / f"{name}.html").write_text(html)
        yield SimpleNamespace(origin=origin, model=model, browser=browser)


@pytest.fixture(params=["6", "7"])
def page(request, environment):
    with open_context(environment.browser) as context:
        page = context.new_page()
        page.goto(
            f"{environment.origin}/{request.param}.html?{request.node.originalname}{request.param}"
        )
        yield page
        expect(page.get_by_role("alert")).to_have_count(0)


def send_message(page, text):
    page.get_by_role("textbox").fill(text)
    page.get_by_role("textbox").press("Enter")


def wait_for_messages(page, *texts):
    texts_expression = (
        "JSON.stringify([...document.querySelectorAll('p')].map((p) => p.textContent))"
    )
    page.wait_for_function(
        f"(texts) => {texts_expression} === JSON.stringify(texts)", arg=list(texts)
    )


def test_reload_during_an_answer_gives_the_exact_text(environment, page):
    first_gate, second_gate = ThreadSafeEvent(), ThreadSafeEvent()
    environment.model.replies[:] = [
        [*WORDS[:50], first_gate, *WORDS[50:120], second_gate, *WORDS[120:]]
    ]
    initial_request_count = len(environment.model.requests)
    send_message(page, "Count")
    wait_for_messages(page, "Count", "".join(WORDS[:50]))
    first_gate.set()
    page.reload()
    wait_for_messages(page, "Count", "".join(WORDS[:120]))
    page.reload()
    second_gate.set()
    wait_for_messages(page, "Count", "".join(WORDS))
    assert len(environment.model.requests) == initial_request_count + 1


def test_the_stop_button_closes_the_models_socket(environment, page):
    environment.model.replies[:] = [["So far", ThreadSafeEvent(), "never"]]
    send_message(page, "Go")
    wait_for_messages(page, "Go", "So far")
    request = environment.model.requests[-1]
    assert not request.closed.is_set()
    with page.expect_response("**/stop") as stop:
        page.get_by_role("button", name="Stop").click()
    assert stop.value.json() == {"stopped": True}  # so the detach timeout did not end the turn
    request.closed.wait_sync()
    wait_for_messages(page, "Go", "So far")


def test_a_reload_after_an_approval_rebuilds_the_whole_message(environment, page):
    gate = ThreadSafeEvent()

    def reply(request):
        if request.json["messages"][-1]["role"] == "user":
            return ["May I? ", Call("refund", {"order": "A1001", "amount": 1})]
        return ["It is", gate, " done."]

    environment.model.replies[:] = [reply]
    send_message(page, "Refund")
    page.get_by_role("button", name="Approve tool-refund").click()
    wait_for_messages(page, "Refund", "May I? It is")
    page.reload()
    gate.set()
    wait_for_messages(page, "Refund", "May I? It is done.")


@pytest.mark.parametrize("page", ["assistant-ui"], indirect=True)
def test_an_edit_in_assistant_ui_replaces_the_message_for_the_model(environment, page):
    environment.model.replies[:] = [
        lambda request: ["Re: ", request.json["messages"][-1]["content"]]
    ]
    for text in ("Hi", "Book Oslo"):
        send_message(page, text)
        expect(page.get_by_text(f"Re: {text}")).to_be_visible()
    page.get_by_role("button", name="Edit").last.click()
    page.get_by_label("Edited text").fill("Book Rome")
    page.get_by_label("Edited text").press("Enter")
    expect(page.get_by_text("Re: Book Rome")).to_be_visible()
    messages = environment.model.requests[-1].json["messages"]
    texts = [message["content"] for message in messages if message["role"] != "system"]
    assert texts == ["Hi", "Re: Hi", "Book Rome"]
