"""`trioflux chat` in a real terminal, and in a pipe."""

import contextlib
import os
import pty
import select
import signal
import subprocess
import sys

import httpx
import pytest

from support.server import ServerProcess
from support.threaded_server import open_threaded_server
from support.upstream import Call, ThreadSafeEvent, reserve_closed_url
from trioflux.web.auth import mint_token
from trioflux.web.settings import Settings

CHAT_COMMAND = [sys.executable, "-W", "error", "-m", "trioflux", "chat"]
REFUND = Call("refund", {"order": "A1", "amount": 30})
SECRET = "s" * 32
TOKEN = mint_token(Settings(jwt_secret=SECRET), "ann", 3600)


class Terminal:
    def __init__(self, master_fd, process):
        self.master_fd, self.process, self.buffer = master_fd, process, b""

    def expect_output(self, text):
        while text.encode() not in self.buffer:
            assert select.select([self.master_fd], [], [], 30)[0], self.buffer
            self.buffer += os.read(self.master_fd, 4096)
        self.buffer = self.buffer.partition(text.encode())[2]

    def answer_prompt(self, prompt, line):
        self.expect_output(prompt)
        os.write(self.master_fd, line.encode() + b"\n")

    def press_ctrl_c(self):
        self.process.send_signal(signal.SIGINT)


@contextlib.contextmanager
def open_terminal(*arguments):
    master_fd, slave_fd = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], slave_fd)
    with subprocess.Popen(
        [*CHAT_COMMAND, *arguments], start_new_session=True, **streams
    ) as process:
        try:
            yield (terminal := Terminal(master_fd, process))
            terminal.answer_prompt("> ", "\x04")
            assert process.wait(30) == 0
        finally:
            process.kill()
            os.close(master_fd)
            os.close(slave_fd)


def run_piped(text, *arguments):
    return subprocess.run([*CHAT_COMMAND, *arguments], input=text, capture_output=True, text=True)


def test_ctrl_c_stops_the_turn_but_not_the_program():
    with (
        open_threaded_server(["第一", ThreadSafeEvent()], "next") as server,
        open_terminal(server.url) as terminal,
    ):
        terminal.answer_prompt("> ", "hi")
        terminal.expect_output("第一")
        terminal.press_ctrl_c()
        terminal.expect_output("[stopped]")
        server.model.requests[0].closed.wait_sync()
        terminal.answer_prompt("> ", "again")
        terminal.expect_output("next")


def test_prompts_for_token_and_approvals():
    with (
        open_threaded_server(*[REFUND, "finished"] * 3, jwt_secret=SECRET) as server,
        open_terminal(server.url) as terminal,
    ):
        terminal.answer_prompt("Token: ", TOKEN)
        for choice in ("Y", "no", "e"):
            terminal.answer_prompt("> ", "refund it")
            terminal.expect_output('Allow refund {"order": "A1", "amount": 30}?')
            terminal.answer_prompt("[e]dit: ", choice)
        for arguments in ("[1]", '{"order": "A1"}'):  # rejected by the client, then by the server
            terminal.answer_prompt("JSON: ", arguments)
            terminal.answer_prompt("[e]dit: ", "e")
        terminal.answer_prompt("JSON: ", '{"order": "A1", "amount": 5}')
        terminal.expect_output("finished")
        assert server.refunds == [("A1", 30), ("A1", 5)]


def test_piped_session_filters_control_characters_and_resumes_at_its_approval():
    with open_threaded_server(["a\x1b[2Jb\r\x07", REFUND], "finished", jwt_secret=SECRET) as server:
        first = run_piped("hi\n", server.url, "--token", TOKEN)
        assert first.stdout.startswith("a\ufffd[2Jb\ufffd\n") and not server.refunds
        response = httpx.get(f"{server.url}/sessions", headers={"Authorization": f"Bearer {TOKEN}"})
        session_id = response.json()["sessions"][0]["id"]
        second = run_piped("y\n", server.url, "--token", TOKEN, "--session", session_id)
        assert second.stdout.endswith("finished\n") and second.returncode == 0
        unauthorized = run_piped("hi\n", server.url)
        assert unauthorized.returncode == 1 and "--token" in unauthorized.stderr


def test_unreachable_server_error_names_the_url():
    with reserve_closed_url() as url:
        result = run_piped("hi\n", url)
    assert result.returncode == 1 and result.stderr.startswith(f"Error: cannot reach {url}")


@pytest.mark.parametrize(
    "lines, cause",
    [
        ("", "the input has ended"),
        ("and my other order?\nyes\n", "'and my other order?', not yes, no or edit"),
        ("e\n[1]\nyes\n", "not a JSON object"),
        ('e\n{"order": "A1"}\nyes\n', "the decision was not applied"),
    ],
)
def test_a_pipe_that_leaves_an_approval_undecided_fails_and_approves_nothing(lines, cause):
    with open_threaded_server(REFUND, "finished") as server:
        result = run_piped(f"refund it\n{lines}", server.url)
        (session,) = httpx.get(f"{server.url}/sessions").json()["sessions"]
    assert (result.returncode, session["status"], server.refunds) == (1, "interrupted", [])
    assert cause in result.stderr and f"--session {session['id']}" in result.stderr


def test_a_pipe_continues_after_an_approval():
    with open_threaded_server(REFUND, "finished", "welcome") as server:
        result = run_piped("refund it\r\n\r\nYes\r\nthanks\r\n", server.url)
    assert (result.returncode, server.refunds) == (0, [("A1", 30)])
    assert result.stdout.endswith("finished\nwelcome\n")


def run_with_encoding(encoding, input_bytes, url):
    env = os.environ | {"PYTHONIOENCODING": encoding}
    return subprocess.check_output([*CHAT_COMMAND, url], input=input_bytes, env=env)


def test_truncated_utf8_input_is_replaced():
    with open_threaded_server("ok") as server:
        assert run_with_encoding("utf-8", b"cut " + "🙂".encode()[:3], server.url) == b"ok\n"
        assert server.model.requests[0].json["messages"][-1]["content"] == "cut \ufffd"


def test_an_emoji_that_the_output_cannot_encode_is_replaced():
    with open_threaded_server("é🙂") as server:
        assert run_with_encoding("cp1252", b"hi", server.url) == b"\xe9?\n"


def test_approval_stays_pending_after_a_turn_stopped_before_its_start():
    with open_threaded_server(REFUND, "finished") as server:
        run_piped("refund it\n", server.url)
        session_id = httpx.get(f"{server.url}/sessions").json()["sessions"][0]["id"]
        for route in ("stop", "stream"):
            body = {"turn_id": "t", "content": "never mind"}
            httpx.post(f"{server.url}/sessions/{session_id}/{route}", json=body).raise_for_status()
        result = run_piped("y\n", server.url, "--session", session_id)
    assert (result.returncode, server.refunds) == (0, [("A1", 30)])


ASSISTANT_AGENT = """
import trio, trioflux

async def agent(turn):
    if turn.decision:
        return
    if turn.content == "wait":
        await turn.emit("waiting")
        while not await trio.Path("continue").exists():
            await trio.sleep(0.01)
    elif turn.content in ("ask_user", "select"):
        arguments = {"question": "Which?", "choices": ["red", "blue"]}
        await turn.end_step([trioflux.ToolCall("c1", turn.content, arguments)])
        await turn.interrupt(turn.open_calls[0], kind="client_tool")
    else:
        turn.state["last"] = turn.content
        names = [(await turn.read_file(id)).name for id in turn.attachment_ids]
        await turn.emit_data("got", [turn.content, names, turn.context])
        await turn.emit_source("https://example.com/", "Example")
"""


@pytest.fixture(scope="module")
def assistant_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("assistant")
    (directory / "user_app.py").write_text(ASSISTANT_AGENT)
    with ServerProcess("user_app:agent", "--store", "memory", cwd=directory) as server:
        yield server


def test_a_pipe_sends_files_and_context_and_answers_client_tools(assistant_server):
    options = ["--attach", str(assistant_server.cwd / "user_app.py"), "--context", "[1]"]
    result = run_piped("a\n/state\nask_user\n2\nselect\n", assistant_server.url, *options)
    assert result.returncode == 0, result.stderr
    assert {
        '[got] ["a", ["user_app.py"], [1]]',
        '[got] ["/state", [], [1]]',
        "[source] Example https://example.com/",
        "Which?",
        "← blue",
        "← the terminal chat cannot run the client tool select",
    } <= set(result.stdout.splitlines())


def test_a_line_entered_during_a_turn_steers_it_and_commands_run(assistant_server):
    with open_terminal(assistant_server.url) as terminal:
        terminal.answer_prompt("> ", "wait")
        terminal.answer_prompt("waiting", "late")
        (assistant_server.cwd / "continue").touch()
        terminal.expect_output('[got] ["late", [], null]')
        terminal.answer_prompt("> ", "/state")
        terminal.expect_output('"last": "late"')
        terminal.answer_prompt("> ", "/attach missing.txt")
        terminal.expect_output("No such file")
        terminal.answer_prompt("> ", "/attach " + str(assistant_server.cwd / "continue"))
        terminal.answer_prompt("> ", "/title Notes")
        terminal.answer_prompt("> ", "b")
        terminal.expect_output('[got] ["b", ["continue"], null]')
    assert httpx.get(f"{assistant_server.url}/sessions").json()["sessions"][0]["title"] == "Notes"


def test_a_rejection_may_have_a_reason():
    with open_threaded_server(REFUND, "finished") as server:
        run_piped("refund it\nNo: too much\n", server.url)
        assert "too much" in server.model.requests[1].json["messages"][-1]["content"]
    assert not server.refunds
