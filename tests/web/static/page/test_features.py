"""Files, questions, sub-agents, steering, editing and renaming, and their accessibility."""

import base64
from pathlib import Path

import pytest
from playwright.sync_api import expect

import trioflux
from support.browser import open_context
from support.chat_page import ChatPage
from support.requirements import skip_or_fail
from support.upstream import Call, ThreadSafeEvent, open_threaded_model_server

AXE_PATH = Path(__file__).parents[1] / "sdk" / "node_modules" / "axe-core" / "axe.min.js"
GIF_IMAGE = base64.b64decode("R0lGODlhAQABAIAAAA92bgAAACwAAAAAAQABAAACAkQBADs=")
DISPATCH_FILE_SCRIPT = """(input, type) => {
    const data = new DataTransfer();
    data.items.add(new File([type], `${type}.txt`, {type: "text/plain"}));
    const options = {bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data};
    input.dispatchEvent(new (type === "drop" ? DragEvent : ClipboardEvent)(type, options));
}"""
REFUND = Call("refund", {"order": "A1", "amount": 30})
QUESTION = Call("ask_user", {"question": "Which order?", "choices": ["A1", "B2"]})


@trioflux.tool(needs_approval=True)
async def refund(order: str, amount: float) -> str:
    return "Refunded"


@pytest.fixture
def serve_tools(serve_agent, exit_stack):
    """A function that serves an agent with `tools`, and returns its URL and its model."""

    def serve(tools, *replies):
        upstream = exit_stack.enter_context(open_threaded_model_server(*replies))
        model = trioflux.OpenAIModel("m", base_url=upstream.url)
        return serve_agent(trioflux.ModelAgent(model, tools=tools)), upstream

    return serve


def get_last_prompt_text(upstream):
    return upstream.requests[-1].json["messages"][-1]["content"]


def test_files_are_attached_by_button_paste_and_drop(serve_agent, open_chat):
    async def agent(turn):
        files = [await turn.read_file(id) for id in turn.attachment_ids]
        await turn.emit(", ".join(f"{file.name} {len(file)}" for file in files))

    chat = open_chat(serve_agent(agent))
    held_routes = []
    chat.page.route("**/files?*", lambda route: held_routes.append(route), times=1)
    with chat.page.expect_file_chooser() as chooser:
        chat.get_button("Attach files").click()
    chooser.value.set_files({"name": "图.gif", "mimeType": "image/gif", "buffer": GIF_IMAGE})
    expect(chat.page.get_by_role("progressbar")).to_be_visible()
    expect(chat.page.locator("#uploads img")).to_be_visible()
    for event_type in ("paste", "drop"):
        chat.message_input.evaluate(DISPATCH_FILE_SCRIPT, event_type)
    chat.send("read")
    expect(chat.page.get_by_text("Waiting to send…")).to_be_visible()
    held_routes.pop().continue_()
    chat.expect_answers(f"图.gif {len(GIF_IMAGE)}, paste.txt 5, drop.txt 4")
    chat.page.reload()
    expect(chat.page.locator(".question .name")).to_have_text(["图.gif", "paste.txt", "drop.txt"])
    expect(chat.page.locator(".question img").first).to_be_visible()
    with chat.page.expect_download() as download:
        chat.get_button("drop.txt").click()
    assert Path(download.value.path()).read_text() == "drop"


def test_a_failed_upload_is_reported_on_its_file(start_server, open_chat):
    chat = open_chat(start_server("Hello", max_file_bytes=2).url)
    chat.message_input.evaluate(DISPATCH_FILE_SCRIPT, "drop")
    expect(chat.page.locator("#uploads")).to_contain_text("size limit")
    chat.get_button("Remove drop.txt").click()
    chat.send("hi")
    chat.expect_answers("Hello")


def test_a_question_is_answered_with_a_choice_or_with_text(serve_tools, open_chat):
    url, upstream = serve_tools([trioflux.ask_user], QUESTION, ["Again.", QUESTION], "Finished.")
    chat = open_chat(url)
    chat.send("hi")
    chat.get_button("B2").click()
    chat.expect_answers("Again.")
    assert get_last_prompt_text(upstream) == "B2"
    chat.page.get_by_label("Your answer").fill("neither")
    chat.get_button("Answer").click()
    chat.expect_answers("Again.", "Finished.")
    assert get_last_prompt_text(upstream) == "neither"


def test_sources_and_data_are_displayed(serve_agent, open_chat):
    async def agent(turn):
        await turn.emit_source("https://example.com/a", "Manual")
        await turn.emit_source("javascript:void(0)", "Script")
        for percent in (10, 100):
            await turn.emit_data("progress", {"percent": percent}, id="p")

    chat = open_chat(serve_agent(agent))
    chat.send("hi")
    for _ in range(2):
        expect(chat.page.locator(".data pre")).to_have_text(['{ "percent": 100 }'])
        expect(chat.page.locator(".sources").get_by_role("link")).to_have_text(["Manual"])
        chat.page.reload()


def test_a_subagent_is_displayed_live_and_collapsed(serve_tools, open_chat):
    gate = ThreadSafeEvent()

    async def researcher(turn):
        await turn.emit("Searching.")
        await gate.wait()

    tool = trioflux.subagent(researcher, name="research", description="Researches.")
    chat = open_chat(serve_tools([tool], Call("research", {"task": "a"}), "Finished.")[0])
    chat.send("hi")
    child_text = chat.page.locator(".subagent .markdown")
    expect(child_text).to_have_text("Searching.")
    expect(child_text).to_be_hidden()
    chat.page.locator(".tool summary").click()
    expect(child_text).to_be_visible()
    gate.set()
    chat.expect_answers("Finished.")


@pytest.mark.parametrize("has_next_step", [True, False])
def test_typing_during_an_answer_steers_it(start_server, open_chat, has_next_step):
    gate, calls = ThreadSafeEvent(), [Call("look_up", {"order": "A1"})] * has_next_step
    server = start_server(["one", gate, *calls], "two")
    chat = open_chat(server.url)
    chat.send("hi")
    chat.expect_answers("one")
    chat.message_input.fill("in French")
    chat.message_input.press("Enter")
    expect(chat.page.get_by_text("at its next step")).to_be_visible()
    gate.set()
    for _ in range(2):
        chat.expect_answers("one", "two")
        expect(chat.page.locator(".question p")).to_have_text(["hi", "in French"])
        chat.page.reload()
    assert get_last_prompt_text(server.model) == "in French"


def test_an_edited_message_supersedes_the_later_ones(start_server, open_chat):
    server = start_server("one", "two", "three")
    chat = open_chat(server.url)
    chat.send("a")
    chat.send("b")
    chat.expect_answers("one", "two")
    chat.expect_ready()
    chat.get_button("Edit message").first.click()
    chat.page.get_by_label("Edited message").fill("c")
    chat.get_button("Send again").click()
    chat.expect_answers("three")
    expect(chat.page.locator(".version .question p")).to_have_text(["a", "b"])
    assert server.model.requests[-1].json["messages"] == [{"role": "user", "content": "c"}]


def test_everything_is_reachable_with_the_keyboard(serve_tools, open_chat):
    url, upstream = serve_tools([refund, trioflux.ask_user], QUESTION, REFUND, "Finished.")
    chat = open_chat(url)
    keyboard = chat.page.keyboard

    def activate_control(locator, key="Shift+Tab"):
        expect(locator).to_be_attached()
        for _ in range(25):
            keyboard.press(key)
            if locator.evaluate("(element) => element === document.activeElement"):
                return keyboard.press("Enter")
        pytest.fail(f"{key} does not reach {locator}")

    expect(chat.message_input).to_be_focused()
    keyboard.type("hi\n")
    activate_control(chat.get_button("A1"))
    activate_control(chat.get_button("Reject with a reason"))
    keyboard.type("too much\n")
    chat.expect_answers("Finished.")
    assert "too much" in get_last_prompt_text(upstream)
    activate_control(chat.get_button("Rename chat"))
    keyboard.type("Refunds\n")
    expect(chat.session_items).to_have_text(["Refunds"])
    activate_control(chat.page.get_by_role("link", name="New chat"))
    expect(chat.user_messages).to_have_count(0)
    activate_control(chat.session_items.get_by_role("link"))
    chat.expect_answers("Finished.")
    chat.page.once("dialog", lambda dialog: dialog.accept())
    activate_control(chat.get_button("Delete Refunds"))
    expect(chat.session_items).to_have_count(0)


@pytest.mark.parametrize("width", [1100, 360])
def test_axe_reports_no_violation(serve_tools, browser, width, tmp_path):
    if not AXE_PATH.exists():
        skip_or_fail("needs axe-core: npm install --prefix tests/web/static/sdk")

    @trioflux.tool
    async def look_up(order: str, turn: trioflux.Turn) -> str:
        await turn.emit_source("https://example.com/refunds", "Refund policy")
        await turn.emit_data("order", {"id": order, "paid": 30})
        return "delivered"

    text = "- [x] Delivered\n\n| Item | Paid |\n|-|-|\n| Lamp | $30 |\n\n```sh\nrefund A1\n```"
    replies = [Call("look_up", {"order": "A1"}), [text, QUESTION], REFUND]
    url, _ = serve_tools([look_up, refund, trioflux.ask_user], *replies)
    with open_context(browser, viewport={"width": width, "height": 800}) as context:
        chat = ChatPage(context, url)
        chat.page.evaluate(AXE_PATH.read_text())

        def check_page(color_scheme):
            chat.page.emulate_media(color_scheme=color_scheme)
            chat.page.screenshot(path=tmp_path / f"{color_scheme}.png")
            assert chat.page.evaluate("axe.run().then((result) => result.violations)") == []

        chat.send("Please refund my lamp")
        chat.message_input.evaluate(DISPATCH_FILE_SCRIPT, "drop")
        expect(chat.answers.locator("table")).to_be_visible()
        expect(chat.get_button("A1")).to_be_visible()
        check_page("dark")
        chat.get_button("A1").click()
        expect(chat.approval_card).to_be_visible()
        check_page("light")
