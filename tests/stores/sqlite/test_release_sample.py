"""The runtime on a file that release 0.1.0 wrote: see `samples/write_release_0_1_0.py`."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from support.agents import approval_agent
from support.observation import collect_frames, get_payloads, get_terminal_reason
from trioflux import open_runtime

SAMPLE = Path(__file__).with_name("samples") / "release-0.1.0.sql"


@pytest.fixture
async def runtime(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.executescript(SAMPLE.read_text())
    async with open_runtime(approval_agent, store=tmp_path / "db") as runtime:
        yield runtime


async def test_a_pending_approval_can_be_approved(runtime):
    session = runtime.session("approval", user="ann")
    interrupt_id = (await session.info()).interrupt["interrupt_id"]
    frames = await collect_frames(session.resume(interrupt_id, "approve"))
    assert get_payloads(frames, "turn.tool_result")[0]["result"] == {"refunded": 5}
    assert get_terminal_reason(frames) == "complete"


async def test_a_turn_that_was_running_ends_with_its_text_and_an_unknown_result(runtime):
    session = runtime.session("cut", user="ann")
    frames = await collect_frames(session.attach(0))
    assert get_payloads(frames) == ["Checking.", "Working."]
    assert get_terminal_reason(frames) == "server_lost"
    _, call, result, text = await session.messages()
    assert (call.content, result.status, text.content) == ("Checking.", "unknown", "Working.")


async def test_a_fractional_token_count_is_rounded_up(runtime):
    session = runtime.session("fraction", user="ann")
    assert (await session.messages())[-1].usage.output_tokens == 2
    assert get_terminal_reason(await collect_frames(session.stream("next"))) == "interrupt"


async def test_a_non_string_owner_becomes_a_string(runtime):
    assert [info.id for info in (await runtime.list_sessions(user="42")).sessions] == ["owner"]
    frames = await collect_frames(runtime.session("owner", user="42").stream("first"))
    assert get_terminal_reason(frames) == "interrupt"


async def test_text_emitted_during_a_tool_call_follows_the_result(runtime):
    messages = await runtime.session("interleaved", user="ann").messages()
    assert [message.role for message in messages[:3]] == ["user", "assistant", "tool"]
    assert messages[2].status == "ok"
    assert "".join(message.content for message in messages[3:]) == "Working.Done."
