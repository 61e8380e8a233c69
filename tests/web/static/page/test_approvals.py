"""Tool calls and the approval card."""

import httpx
import pytest
from playwright.sync_api import expect

from support.upstream import Call
from trioflux import ToolCall

REFUND = Call("refund", {"order": "A1", "amount": 30})


@pytest.fixture
def server(start_server):
    return start_server(["Checking.", Call("look_up", {"order": "A1"})], REFUND, "Finished.")


@pytest.fixture
def chat(server, open_chat):
    chat = open_chat(server.url)
    chat.send("refund A1")
    expect(chat.approval_card).to_contain_text("Allow refund to run?")
    return chat


def expect_tools(chat, *states):
    expect(chat.page.locator(".tool .state")).to_have_text(list(states))


def iterate_live_and_reloaded(chat):
    yield
    chat.page.reload()
    yield


def approve_with_arguments(chat, text):
    chat.approval_card.get_by_role("textbox").fill(text)
    chat.get_button("Approve").click()


@pytest.mark.parametrize(
    "reload, choice, amounts",
    [(False, "Approve", [30]), (True, "Edit", [5]), (False, "Reject", [])],
)
def test_approve_edit_and_reject(server, chat, reload, choice, amounts):
    if reload:
        chat.page.reload()
    expect_tools(chat, "Done", "Needs approval")
    expect(chat.approval_card).to_contain_text('"amount": 30')
    chat.get_button(choice).click()
    if choice == "Edit":
        approve_with_arguments(chat, '{"order": "A1", "amount": 5}')
    for _ in iterate_live_and_reloaded(chat):
        chat.expect_answers("Checking.", "Finished.")
        expect_tools(chat, "Done", "Done" if amounts else "Rejected")
        expect(chat.approval_card).to_have_count(0)
        for amount in amounts:
            tool = chat.page.locator(".tool").last
            tool.locator("summary").click()
            expect(tool.get_by_text(f"Refunded ${amount}.00")).to_be_visible()
            expect(tool.locator(".arguments")).to_contain_text(f'"amount": {amount}')
    assert server.refunds == [("A1", amount) for amount in amounts]


def test_invalid_edits_show_an_error_and_keep_the_approval_pending(server, chat):
    chat.get_button("Edit").click()
    for text in ("{oops", "[1]"):
        approve_with_arguments(chat, text)
        expect(chat.approval_card).to_contain_text("must be a JSON object")
    approve_with_arguments(chat, '{"order": "A1", "amount": "lots"}')
    expect(chat.approval_card.get_by_role("alert")).to_contain_text("amount")
    expect(chat.approval_card.get_by_role("textbox")).to_have_value(
        '{"order": "A1", "amount": "lots"}'
    )
    approve_with_arguments(chat, '{"order": "A1", "amount": 1}')
    chat.expect_answers("Checking.", "Finished.")
    expect(chat.page.locator("#notice")).to_be_hidden()
    assert server.refunds == [("A1", 1)]


def test_a_decision_in_one_tab_reaches_the_other(chat, open_chat):
    other = open_chat(chat.page.url)
    other.get_button("Reject").click()
    chat.expect_answers("Checking.", "Finished.")
    expect_tools(chat, "Done", "Rejected")
    expect(chat.approval_card).to_have_count(0)


def test_new_message_rejects_the_pending_approval(server, chat):
    chat.send("never mind")
    chat.expect_answers("Checking.", "Finished.")
    expect_tools(chat, "Done", "Rejected")
    assert not server.refunds


def test_decision_request_is_retried_after_a_timeout(server, chat):
    chat.page.clock.install()
    held_routes = []
    chat.page.route("**/resume", lambda route: held_routes.append(route), times=1)
    with chat.page.expect_request("**/resume"):
        chat.get_button("Approve").click()
    chat.page.clock.fast_forward(30_000)
    expect(chat.page.locator("#notice")).to_contain_text("timed out")
    chat.expect_answers("Checking.", "Finished.")
    assert server.refunds == [("A1", 30)]
    held_routes.pop().abort()


def get_session_url(server, chat):
    return f"{server.url}/sessions/{chat.session_id}"


def stop_before_start(chat, route_pattern, url, id_field):
    """Make a stop reach the server ahead of the page's next request to `route_pattern`."""

    def stop_then_continue(route):
        httpx.post(f"{url}/stop", json={"turn_id": route.request.post_data_json[id_field]})
        route.continue_()

    chat.page.route(route_pattern, stop_then_continue, times=1)


def test_a_message_stopped_before_its_start_leaves_the_approval_pending(server, chat):
    stop_before_start(chat, "**/stream", get_session_url(server, chat), "turn_id")
    chat.send("never mind")
    expect(chat.message_input).to_have_value("never mind")
    for _ in iterate_live_and_reloaded(chat):
        expect(chat.user_messages).to_have_text(["refund A1"])
        expect_tools(chat, "Done", "Needs approval")
        expect(chat.approval_card).to_be_visible()
    chat.get_button("Approve").click()
    chat.expect_answers("Checking.", "Finished.")
    assert server.refunds == [("A1", 30)]


def test_a_decision_stopped_before_its_start_runs_nothing(server, chat):
    stop_before_start(chat, "**/resume", get_session_url(server, chat), "turn_id")
    chat.get_button("Approve").click()
    expect_tools(chat, "Done", "Not run")
    expect(chat.page.locator(".facts").last).to_contain_text("Stopped")
    expect(chat.approval_card).to_have_count(0)
    assert not server.refunds


def test_text_emitted_during_an_approval_is_rendered_in_its_own_turn(serve_agent, open_chat):
    async def agent(turn):
        if turn.decision:
            await turn.add_result(turn.decision.call, "paid")
            await turn.emit("Finished.")
        else:
            await turn.end_step([call := ToolCall("c", "pay", {})])
            await turn.emit("Progress.")
            await turn.interrupt(call)

    chat = open_chat(serve_agent(agent))
    chat.send("pay")
    chat.get_button("Approve").click()
    for _ in iterate_live_and_reloaded(chat):
        chat.expect_answers("Progress.", "Finished.")
        expect(chat.page.locator(".turn").first).to_contain_text("Progress.")
        expect_tools(chat, "Done")
