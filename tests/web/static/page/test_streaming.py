"""The chat page with disconnects, reloads, restarts, stops and many tabs."""

import re

import httpx
import pytest
from playwright.sync_api import expect

from support.fault_proxy import FaultInjectionProxy
from support.nginx import run_nginx
from support.server import ServerProcess
from support.upstream import ThreadSafeEvent, open_threaded_model_server


def get_message_texts(server, chat):
    messages = httpx.get(f"{server.url}/sessions/{chat.session_id}/messages").json()["messages"]
    return [message["content"] for message in messages]


def test_tokens_stream_and_disconnects_inside_characters_lose_nothing(
    start_server, open_chat, exit_stack
):
    tokens = ["第一", "第二", "😀", "第三", " end"]
    gates = [ThreadSafeEvent() for _ in tokens]
    server = start_server([step for pair in zip(gates, tokens, strict=True) for step in pair])
    proxy = exit_stack.enter_context(FaultInjectionProxy(server.url))
    for token, byte_count in [("第二", 4), ("😀", 2), ("第三", 1)]:
        proxy.disconnect_after(b'"payload":"' + token.encode()[:byte_count])
    chat = open_chat(proxy.url)
    chat.send("count")
    for count, gate in enumerate(gates, 1):
        gate.set()
        chat.expect_answers("".join(tokens[:count]))
    chat.expect_ready()
    assert chat.answers.text_content() == "".join(tokens)
    assert (proxy.cuts, len(server.model.requests)) == (3, 1)


def test_disconnect_before_first_frame_runs_the_message_once(start_server, open_chat, exit_stack):
    server = start_server("Hello")
    proxy = exit_stack.enter_context(FaultInjectionProxy(server.url))
    chat = open_chat(proxy.url)
    proxy.disconnect_before(b"text/event-stream")
    chat.send("hi")
    chat.expect_answers("Hello")
    chat.expect_ready()
    assert (proxy.cuts, len(server.model.requests), get_message_texts(server, chat)) == (
        1,
        1,
        ["hi", "Hello"],
    )


@pytest.mark.parametrize("replay_seconds", [300, 0], ids=["replayed", "from history"])
def test_stream_resumes_after_going_offline(
    start_server, open_chat, context, exit_stack, replay_seconds
):
    gate = ThreadSafeEvent()
    server = start_server(["one", gate, " two"], replay_seconds=replay_seconds)
    proxy = exit_stack.enter_context(FaultInjectionProxy(server.url))
    chat = open_chat(proxy.url)
    chat.send("hi")
    chat.expect_answers("one")
    expect(chat.connection_status).to_have_text("Streaming")
    context.set_offline(True)
    proxy.close_all_connections()  # Chromium's offline mode keeps connections open
    expect(chat.connection_status).to_have_text("Offline")
    gate.set()
    httpx.get(f"{server.url}/sessions/{chat.session_id}/stream")  # returns when the turn has ended
    assert get_message_texts(server, chat) == ["hi", "one two"]
    chat.expect_answers("one")
    status = 200 if replay_seconds else 410
    with chat.page.expect_response(
        lambda response: "/stream" in response.url and response.status == status
    ):
        context.set_offline(False)
    chat.expect_answers("one two")
    expect(chat.connection_status).to_have_text("Connected")


def test_reload_resumes_the_running_turn(start_server, open_chat):
    gate = ThreadSafeEvent()
    server = start_server("earlier", ["one", gate, " two"])
    chat = open_chat(server.url)
    chat.send("first")
    chat.expect_answers("earlier")
    chat.send("second")
    chat.expect_answers("earlier", "one")
    chat.page.reload()
    chat.expect_answers("earlier", "one")
    expect(chat.get_button("Stop")).to_be_visible()
    gate.set()
    chat.expect_answers("earlier", "one two")
    expect(chat.user_messages).to_have_text(["first", "second"])


def test_a_second_tab_follows_this_turn_and_later_ones(start_server, open_chat):
    gates = ThreadSafeEvent(), ThreadSafeEvent()
    server = start_server(["one", gates[0], " two"], ["three", gates[1], " four"], "five")
    first = open_chat(server.url)
    first.send("a")
    first.expect_answers("one")
    second = open_chat(first.page.url)
    second.expect_answers("one")
    gates[0].set()
    first.send("b")
    second.expect_answers("one two", "three")
    gates[1].set()
    second.expect_ready()
    # A turn started outside the browser is found only by polling.
    httpx.post(f"{server.url}/sessions/{first.session_id}/stream", json={"content": "c"})
    for chat in (first, second):
        chat.expect_answers("one two", "three four", "five")
        expect(chat.user_messages).to_have_text(["a", "b", "c"])


@pytest.mark.parametrize(
    # Seven tabs exceed the browser's limit of six connections.
    "setup, tab_count",
    [("one session", 10), ("separate sessions", 7), ("no Web Locks", 7)],
)
def test_many_tabs_all_receive_the_turn_and_none_blocks_a_stop(
    start_server, open_chat, context, setup, tab_count
):
    gate = ThreadSafeEvent()
    server = start_server(["one", gate, " two", ThreadSafeEvent()])
    if setup == "no Web Locks":  # simulates plain HTTP, where only a focused tab has a slot
        context.add_init_script("delete Navigator.prototype.locks; document.hasFocus = () => false")
    tabs = []
    for _ in range(tab_count):
        reuses_session = bool(tabs) and setup == "one session"
        tabs.append(chat := open_chat(tabs[0].page.url if reuses_session else server.url))
        if not reuses_session:
            chat.send("hi")
        chat.expect_answers("one")
    gate.set()
    for chat in tabs:
        chat.expect_answers("one two")
    tabs[-1].get_button("Stop").click()
    server.model.requests[-1].closed.wait_sync()
    assert not any(request.closed.is_set() for request in server.model.requests[:-1])


def test_turns_in_a_hidden_tab_and_an_unselected_chat_are_not_abandoned(start_server, open_chat):
    """One test covers both cases, so that `detach_seconds` elapses only once."""
    server = start_server(["one", 4.0, " two"], detach_seconds=3)
    hidden, unselected = open_chat(server.url), open_chat(server.url)
    unselected.send("unselected")
    unselected.expect_answers("one")
    unselected.page.get_by_role("link", name="New chat").click()
    hidden.send("hidden")
    hidden.expect_answers("one")
    hidden.page.evaluate("""Object.defineProperty(document, "hidden", {value: true});
                            document.dispatchEvent(new Event("visibilitychange"))""")
    server.agent_exited.wait_sync()
    unselected.session_items.get_by_role("link", name="unselected").click()
    for chat in (hidden, unselected):
        chat.expect_answers("one two")


def test_a_turn_is_followed_across_a_restart(open_chat, exit_stack):
    model = exit_stack.enter_context(
        open_threaded_model_server(["kept text", ThreadSafeEvent()], " and the rest")
    )
    server = exit_stack.enter_context(ServerProcess("--model", "m", "--base-url", model.url))
    chat = open_chat(server.url)
    chat.send("hi")
    chat.expect_answers("kept text")
    server.kill()
    expect(chat.connection_status).to_have_text("Reconnecting")
    expect(chat.page.locator("#notice")).to_contain_text("Cannot reach the server")
    server.start()
    chat.expect_answers("kept text and the rest")
    expect(chat.page.locator("#notice")).to_be_hidden()
    chat.page.reload()
    chat.expect_answers("kept text and the rest")


def test_stop_enables_input_immediately_and_cancels_agent_and_model(start_server, open_chat):
    server = start_server(["one", ThreadSafeEvent()], "next")
    chat = open_chat(server.url)
    chat.send("hi")
    chat.expect_answers("one")
    held_routes = []
    chat.page.route("**/stop", lambda route: held_routes.append(route))
    chat.get_button("Stop").click()
    chat.expect_ready()  # before the server has received the stop
    expect(chat.page.locator(".facts")).to_have_text("Stopping…")
    chat.send("again")
    assert not server.agent_exited.is_set()
    held_routes.pop().continue_()
    chat.expect_answers("one", "next")
    server.agent_exited.wait_sync()
    server.model.requests[0].closed.wait_sync()


def test_rejected_stop_shows_an_error_and_can_be_repeated(start_server, open_chat):
    server = start_server(["one", ThreadSafeEvent()])
    chat = open_chat(server.url)
    chat.send("hi")
    chat.expect_answers("one")
    chat.page.route("**/stop", lambda route: route.fulfill(status=403), times=1)
    chat.get_button("Stop").click()
    expect(chat.page.locator("#notice")).to_contain_text("The stop request failed")
    chat.get_button("Stop").click()
    server.model.requests[0].closed.wait_sync()


def test_the_sdk_from_another_origin_turns_an_abort_into_a_stop(start_server, context):
    host = start_server().url
    server = start_server(["one", ThreadSafeEvent()], "next", allow_origin=host)
    page = context.new_page()
    page.goto(f"{host}/healthz")  # a document without a Content-Security-Policy
    seen = page.evaluate(
        """async (baseUrl) => {
          const { createClient } = await import(`${baseUrl}/client.js`);
          const { sessions } = createClient({ baseUrl });
          const [{ id }, controller, seen] = [await sessions.create(), new AbortController(), []];
          try {
            for await (const _ of sessions.stream(id, "a", [], null, controller.signal)) {
              controller.abort();
            }
          } catch (error) {
            seen.push(error.name);
          }
          for await (const frame of sessions.stream(id, "b")) seen.push(frame.type);
          return seen;
        }""",
        server.url,
    )
    assert seen == ["AbortError", "content", "done"]
    server.model.requests[0].closed.wait_sync()


def test_a_plain_event_source_resumes_promptly_and_ends_on_the_204(
    start_server, context, exit_stack
):
    gate = ThreadSafeEvent()
    server = start_server([gate, "第一", "第二", "第三"])
    proxy = exit_stack.enter_context(FaultInjectionProxy(server.url))
    url = f"{server.url}/sessions/{httpx.post(f'{server.url}/sessions').json()['id']}/stream"
    with httpx.stream("POST", url, json={"content": "hi"}):
        pass
    page = context.new_page()
    page.goto(proxy.url)
    page.evaluate(
        """(url) => new Promise((opened) => {
          const [source, seen] = [new EventSource(url), []];
          source.onopen = opened;
          source.onmessage = (event) => seen.push(event.lastEventId);
          window.ended = new Promise((resolve) => {
            source.onerror = () => source.readyState === EventSource.CLOSED && resolve(seen);
          });
        })""",
        url.replace(server.url, proxy.url),
    )
    proxy.disconnect_after("第二".encode()[:5])
    with page.expect_response(lambda response: response.status == 204):
        gate.set()
    assert (page.evaluate("ended"), proxy.cuts) == (["1", "2", "3", "4"], 1)
    assert int(re.match(r"retry: (\d+)\n", httpx.get(url).text)[1]) <= 1000  # not a browser's 3 s


def test_nginx_does_not_buffer_and_heartbeats_prevent_its_read_timeout(
    start_server, open_chat, exit_stack
):
    gate = ThreadSafeEvent()
    server = start_server(["one", gate, " two", 1.5, " three"], heartbeat_seconds=0.1)
    chat = open_chat(
        exit_stack.enter_context(run_nginx(server.url, directives="proxy_read_timeout 1s;"))
    )
    streams = []
    chat.page.on("request", lambda request: "/stream" in request.url and streams.append(request))
    chat.send("hi")
    chat.expect_answers("one")
    gate.set()
    chat.expect_answers("one two three")
    chat.expect_ready()
    assert [request.method for request in streams] == ["POST"]
    assert httpx.get(chat.page.url).headers["Content-Encoding"] == "gzip"
