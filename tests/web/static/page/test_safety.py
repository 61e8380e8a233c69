"""The page does what its user asked, once, and displays what is true."""

import pytest
from playwright.sync_api import expect

import trioflux
from support.upstream import Call, Error, Think, ThreadSafeEvent
from trioflux.web.auth import mint_token
from trioflux.web.settings import Settings

SECRET = "s" * 32


def build_refund_call(order):
    return Call("refund", {"order": order, "amount": 1})


def get_center(locator):
    expect(locator).to_be_visible()
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def freeze_timers(chat):
    """Keep the interval of a double click from elapsing on a slow machine."""
    chat.page.clock.install(time=0)
    chat.page.clock.pause_at(60)


def sign_in(chat, token):
    chat.page.get_by_label("Token", exact=True).fill(token)
    chat.get_button("Sign in").click()
    expect(chat.page.get_by_role("dialog")).to_be_hidden()


def test_a_double_click_on_approve_decides_one_call(start_server, open_chat):
    history = "line\n\n" * 40  # fills the screen, so that the second card replaces the first
    server = start_server([history, build_refund_call("A1"), build_refund_call("B2")], "Finished.")
    chat = open_chat(server.url)
    chat.send("hi")
    expect(chat.answers.locator("p:not(.draft)")).to_have_count(40)
    chat.get_button("Approve").hover()
    freeze_timers(chat)
    position = get_center(chat.get_button("Approve"))
    chat.page.mouse.click(*position)
    expect(chat.approval_card).to_contain_text("B2")
    chat.page.mouse.click(*position)
    expect(chat.get_button("Approve")).to_be_enabled()
    assert server.refunds == [("A1", 1)]


def test_a_double_click_on_send_or_stop_is_one_action(start_server, open_chat):
    chat = open_chat(start_server(["one", ThreadSafeEvent()]).url)
    chat.message_input.fill("hi")
    chat.get_button("Send").dblclick(delay=50)
    chat.expect_answers("one")
    chat.message_input.fill("draft")
    chat.get_button("Stop").dblclick(delay=50)
    expect(chat.page.locator(".facts")).to_contain_text("Stopped")
    expect(chat.message_input).to_have_value("draft")
    expect(chat.user_messages).to_have_text(["hi"])


def test_enter_twice_on_approve_keeps_the_draft(start_server, open_chat):
    chat = open_chat(start_server(build_refund_call("A1"), "Finished.").url)
    chat.send("hi")
    chat.get_button("Approve").wait_for()
    chat.message_input.fill("draft")
    chat.get_button("Approve").press("Enter")
    chat.page.keyboard.press("Enter")
    chat.expect_answers("Finished.")
    expect(chat.message_input).to_have_value("draft")


def test_large_integers_are_displayed_and_edited_exactly(serve_agent, open_chat):
    async def agent(turn):
        if turn.decision:
            await turn.add_result(turn.decision.call, "ok")
            await turn.emit("{id} {days}".format(**turn.decision.modified_args))
        else:
            call = trioflux.ToolCall("c", "ban", {"id": 1234567890123456789, "days": 1})
            await turn.end_step([call])
            await turn.interrupt(call)

    chat = open_chat(serve_agent(agent))
    chat.send("hi")
    expect(chat.approval_card).to_contain_text("1234567890123456789")
    chat.get_button("Edit").click()
    editor = chat.approval_card.get_by_role("textbox")
    editor.fill(editor.input_value().replace('"days": 1', '"days": 2'))
    chat.get_button("Approve").click()
    chat.expect_answers("1234567890123456789 2")


@pytest.mark.parametrize("next_user", ["ann", "bob"])
def test_an_expired_sign_in_keeps_content_for_its_user_only(start_server, open_chat, next_user):
    chat = open_chat(start_server("private", "second", jwt_secret=SECRET).url)
    sign_in(chat, mint_token(Settings(jwt_secret=SECRET), "ann", 600))
    expect(chat.page.get_by_text("Signed in as ann")).to_be_visible()
    chat.send("hi")
    chat.expect_answers("private")
    expired_token = mint_token(Settings(jwt_secret=SECRET), "ann", -3600)
    headers = {"Authorization": f"Bearer {expired_token}", "Content-Type": "application/json"}
    chat.page.route("**/stream", lambda route: route.continue_(headers=headers), times=1)
    chat.send("late")
    expect(chat.page.get_by_role("dialog")).to_contain_text("Your sign-in has expired")
    assert "private" not in chat.page.content()
    sign_in(chat, mint_token(Settings(jwt_secret=SECRET), next_user, 600))
    expect(chat.page.get_by_text(f"Signed in as {next_user}")).to_be_visible()
    if next_user == "ann":
        chat.expect_answers("private", "second")
    else:
        expect(chat.message_input).to_have_value("")
        expect(chat.user_messages).to_have_count(0)
        assert "late" not in chat.page.evaluate("JSON.stringify(sessionStorage)")


def test_signing_out_reaches_every_tab(start_server, open_chat):
    url = start_server(jwt_secret=SECRET).url
    tabs = [open_chat(url), open_chat(url)]
    for chat in tabs:
        sign_in(chat, mint_token(Settings(jwt_secret=SECRET), "ann", 600))
    tabs[0].get_button("Sign out").click()
    expect(tabs[1].page.get_by_role("dialog")).to_contain_text("needs a token")


def test_retry_asks_after_an_approved_call_and_keeps_the_earlier_answer(start_server, open_chat):
    chat = open_chat(start_server(build_refund_call("A1"), "Finished.", [Error("down")]).url)
    chat.send("hi")
    chat.get_button("Approve").click()
    chat.expect_answers("Finished.")
    chat.page.once("dialog", lambda dialog: dialog.dismiss())
    chat.get_button("Retry").click()
    expect(chat.page.get_by_text("Earlier version")).to_have_count(0)
    chat.page.once("dialog", lambda dialog: dialog.accept())
    chat.get_button("Retry").click()
    for _ in range(2):
        expect(chat.page.locator("#pane").get_by_text("The model failed")).to_be_visible()
        chat.page.get_by_text("Earlier version").click()
        expect(chat.page.locator(".version").get_by_text("Finished.")).to_be_visible()
        expect(chat.page.locator(".version .state")).to_have_text("Done")
        chat.page.reload()


def test_an_unknown_outcome_is_not_labelled_as_a_failure(serve_agent, open_chat):
    async def agent(turn):
        await turn.end_step([call := trioflux.ToolCall("c", "pay", {})])
        await turn.start_call(call)
        raise trioflux.TurnError("lost")

    chat = open_chat(serve_agent(agent))
    chat.send("hi")
    expect(chat.page.locator(".tool .state")).to_have_text("Outcome unknown")
    questions = []
    chat.page.once("dialog", lambda dialog: (questions.append(dialog.message), dialog.dismiss()))
    chat.get_button("Retry").click()
    assert "may already have run pay" in questions[0]


@pytest.mark.parametrize("is_offline", [True, False], ids=["offline", "request lost"])
def test_a_cancelled_decision_can_be_made_again(start_server, open_chat, context, is_offline):
    server = start_server(build_refund_call("A1"), "Finished.")
    chat = open_chat(server.url)
    chat.send("hi")
    chat.get_button("Approve").wait_for()
    context.set_offline(is_offline)
    chat.page.route("**/resume", lambda route: route.abort())
    chat.get_button("Approve").click()
    chat.get_button("Stop").click()
    chat.page.unroute("**/resume")
    context.set_offline(False)
    chat.get_button("Approve").click()
    chat.expect_answers("Finished.")
    assert server.refunds == [("A1", 1)]


def test_an_unsent_message_is_marked_and_survives_a_reload(start_server, open_chat):
    chat = open_chat(start_server("Hello").url)
    chat.page.route("**/stream", lambda route: route.abort())
    chat.send("hi")
    for _ in range(2):
        expect(chat.page.get_by_text("Not sent yet")).to_be_visible()
        chat.page.reload()
    chat.page.unroute("**/stream")
    chat.expect_answers("Hello")
    expect(chat.user_messages).to_have_text(["hi"])


def test_a_draft_stays_with_its_chat(start_server, open_chat):
    chat = open_chat(start_server("Hello").url)
    chat.send("hi")
    chat.expect_answers("Hello")
    chat.message_input.fill("draft")
    chat.page.get_by_role("link", name="New chat").click()
    expect(chat.message_input).to_have_value("")
    chat.page.reload()
    chat.session_items.get_by_role("link").click()
    expect(chat.message_input).to_have_value("draft")


def test_a_message_stopped_after_it_arrived_is_only_in_the_chat(start_server, open_chat):
    chat = open_chat(start_server("Hello").url)
    held_routes = []
    chat.page.route("**/stream", lambda route: held_routes.append(route))
    with chat.page.expect_request("**/stream"):
        chat.send("hi")
    expect(chat.page.get_by_text("Sending…")).to_be_visible()
    held_routes[0].fetch()  # the server answers, and the page gets no response
    chat.page.keyboard.press("Escape")
    chat.expect_answers("Hello")
    expect(chat.message_input).to_have_value("")
    held_routes[0].abort()


def test_earlier_turns_without_output_keep_their_endings(serve_agent, open_chat):
    gate = ThreadSafeEvent()

    async def agent(turn):
        if turn.content == "fail":
            raise trioflux.TurnError("the cause")
        if turn.content == "wait":
            await gate.wait()
        await turn.emit("Hello")

    chat = open_chat(serve_agent(agent))
    chat.send("fail")
    chat.send("wait")
    expect(chat.connection_status).to_have_text("Streaming")
    chat.get_button("Stop").click()
    chat.send("hi")
    chat.expect_answers("Hello")
    chat.page.reload()
    expect(chat.page.locator(".turn").nth(0)).to_contain_text("the cause")
    expect(chat.page.locator(".turn").nth(1)).to_contain_text("Stopped")


def test_a_stop_that_a_reload_interrupts_is_repeated(start_server, open_chat):
    chat = open_chat(start_server(["one", ThreadSafeEvent()]).url)
    chat.send("hi")
    chat.expect_answers("one")
    chat.page.evaluate("() => { fetch = () => new Promise(() => {}); }")  # until the reload
    chat.get_button("Stop").click()
    expect(chat.page.locator(".facts")).to_have_text("Stopping…")
    chat.page.reload()
    expect(chat.page.locator(".facts")).to_contain_text("Stopped")


def test_the_open_block_keeps_its_selection_focus_and_scroll_offset(start_server, open_chat):
    gate = ThreadSafeEvent()
    chat = open_chat(start_server([f"```\n{'wide ' * 99}\n", gate, "more\n```\n\n**end**"]).url)
    chat.send("hi")
    block = chat.answers.locator("pre")
    block.focus()
    block.evaluate("""(pre) => {
        const text = pre.firstChild.firstChild;
        getSelection().setBaseAndExtent(text, 0, text, 4);
        pre.scrollLeft = 100;
    }""")
    gate.set()
    expect(chat.answers.locator("strong")).to_have_text("end")
    expect(block).to_contain_text("more")
    expect(block).to_be_focused()
    assert block.evaluate("(pre) => [pre.scrollLeft, String(getSelection())]") == [100, "wide"]


@pytest.mark.parametrize("action", ["End", "Jump to latest", "Reasoning"])
def test_the_answer_is_followed_again(start_server, open_chat, action):
    gate, lines = ThreadSafeEvent(), "line\n\n" * 60
    chat = open_chat(start_server([lines, Think("hm"), "middle", gate, lines, "last"]).url)
    chat.send("hi")
    expect(chat.answers.locator("p:not(.draft)")).to_have_count(61)
    if action != "Reasoning":
        # Chromium animates PageUp, and the animation would continue after the next action.
        scroller = chat.page.get_by_role("region", name="Conversation")
        scroller.evaluate("""(node) => node.addEventListener("scrollend", () => {
            node.dataset.isAboveEnd = node.scrollHeight - node.scrollTop > 1.5 * node.clientHeight;
        })""")
        scroller.press("PageUp")
        expect(scroller).to_have_attribute("data-is-above-end", "true")
        expect(chat.get_button("Jump to latest")).to_be_visible()
    if action == "End":
        chat.page.keyboard.press("End")
    else:
        chat.page.get_by_text(action).click()
    gate.set()
    expect(chat.answers.locator("p:not(.draft)").last).to_have_text("last")
    expect(chat.answers.locator("p").last).to_be_in_viewport()


def test_escape_stops_the_turn_wherever_the_focus_is(start_server, open_chat):
    chat = open_chat(start_server(["one", ThreadSafeEvent()]).url)
    chat.send("hi")
    chat.expect_answers("one")
    chat.page.get_by_role("link", name="New chat").press("Escape")
    expect(chat.page.locator(".facts")).to_contain_text("Stopped")
