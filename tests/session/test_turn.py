"""What a turn knows, and what it keeps in its session."""

import pytest
import trio

from support.agents import approval_agent, echo_agent
from support.observation import collect_frames, get_payloads, get_terminal_reason
from trioflux import InvalidRequest, NotFound, TooLarge, ToolCall, TurnError, open_runtime


async def list_agent(turn):
    turn.state.setdefault("items", []).append(turn.content)
    turn.state["_private"] = True
    await turn.emit(
        "|".join(message.content for message in turn.messages if message.role == "user")
    )


async def test_state_follows_the_branch_of_the_history():
    async with open_runtime(list_agent) as runtime:
        session = await runtime.create_session()
        for content, options, expected in [
            ("a", {}, "a"),
            ("b", {}, "a|b"),
            ("c", {}, "a|b|c"),
            ("B2", {"rewind_to": "b"}, "a|B2"),
            ("d", {"continue_from": "b"}, "a|b|d"),
            ("e", {"continue_from": ""}, "e"),
            ("f", {"continue_from": "B2"}, "a|B2|f"),
            ("g", {"continue_from": "f"}, "a|B2|f|g"),
        ]:
            frames = await collect_frames(session.stream(content, message_id=content, **options))
            assert get_payloads(frames) == [expected]
            state = {"items": expected.split("|")}
            assert get_payloads(frames, "state") == [await session.get_state()] == [state]
        everything = await session.messages(superseded=True)
        assert len(everything) == 16
        assert [m for m in everything if not m.superseded] == await session.messages()


async def test_state_that_is_not_json_fails_the_turn_and_keeps_the_old():
    async def agent(turn):
        turn.state["value"] = 1 if turn.content == "good" else object()

    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        await collect_frames(session.stream("good"))
        assert get_terminal_reason(await collect_frames(session.stream("bad"))) == "agent_error"
        assert await session.get_state() == {"value": 1}


async def test_a_queued_turn_has_its_own_identity_and_the_token_is_not_stored(autojump_clock):
    async def agent(turn):
        await trio.sleep(1)
        await turn.emit_custom([turn.claims, turn.context, turn.access_token == "secret"])

    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        options = {"claims": {"org": 1}, "context": [2], "access_token": "secret"}
        async with session.stream("a"), session.stream("b", if_busy="queue", **options) as reader:
            assert b"secret" not in repr(await runtime.store.list_entries(session.id)).encode()
            assert (await anext(reader)).payload == [{"org": 1}, [2], True]
        await trio.sleep(1)
        assert "org" not in repr(await runtime.store.get_session(session.id))


async def test_a_title_and_metadata_can_be_set_while_a_turn_runs(autojump_clock):
    async def agent(turn):
        await trio.sleep(1)
        await turn.set_title("By the agent")

    async with open_runtime(agent) as runtime:
        first, second = await runtime.create_session(), await runtime.create_session()
        async with first.stream("go", message_id="m") as reader:
            await first.update(metadata={"pinned": True})
            assert get_terminal_reason([frame async for frame in reader]) == "complete"
        page = await runtime.list_sessions(order="updated")
        assert [(each.id, each.title, each.metadata) for each in page.sessions] == [
            (first.id, "By the agent", {"pinned": True}),
            (second.id, "", {}),
        ]


async def test_data_and_sources_stay_in_the_history():
    async def agent(turn):
        for percent in (0, 100):
            await turn.emit_data("progress", percent, id="job")
        await turn.emit_source("https://example.org", "Example")

    async with open_runtime(agent) as runtime:
        frames = await collect_frames((session := await runtime.create_session()).stream("go"))
        last = (await session.messages())[-1]
        assert (last.data, last.sources) == ((frames[1].payload,), (frames[2].payload,))
        rebuilt = (await session.turn(after=1)).frames
        assert [frame.payload for frame in rebuilt] == [frame.payload for frame in frames[1:]]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"result": {"text": "a"}}, ('{"text":"a"}', "ok")),
        ({"result": None}, ("null", "ok")),
        ({"error": "no selection"}, ("no selection", "error")),
    ],
)
async def test_a_client_tools_answer_is_its_result(answer, expected):
    async def agent(turn):
        if not turn.decision:
            await turn.end_step([call := ToolCall("c", turn.client_tools[0].name)])
            await turn.interrupt(call, kind="client_tool")
        await turn.emit(turn.client_tools[0].name)

    async with open_runtime(agent, max_client_result_bytes=100) as runtime:
        session = await runtime.create_session()
        frames = await collect_frames(session.stream("go", client_tools=[{"name": "select"}]))
        interrupt_id = frames[-1].payload["interrupt_id"]
        with pytest.raises(InvalidRequest, match="client runs"):
            await collect_frames(session.resume(interrupt_id, "approve"))
        with pytest.raises(TooLarge, match="max_client_result_bytes"):
            session.resume(interrupt_id, result="x" * 100)
        assert get_payloads(await collect_frames(session.resume(interrupt_id, **answer))) == [
            "select"
        ]
        result = (await session.messages())[2]
        assert (result.content, result.status) == expected


async def test_a_result_for_a_server_tool_is_refused_and_a_rejection_has_its_reason():
    async with open_runtime(approval_agent) as runtime:
        session = await runtime.create_session()
        interrupt_id = (await collect_frames(session.stream("go")))[-1].payload["interrupt_id"]
        with pytest.raises(InvalidRequest, match="server runs"):
            await collect_frames(session.resume(interrupt_id, result="forged"))
        frames = await collect_frames(session.resume(interrupt_id, "reject", reason="too much"))
        assert "too much" in frames[0].payload["result"]


async def test_a_rewind_keeps_an_approved_call_for_the_model():
    async def agent(turn):
        await turn.emit_custom([(c.name, r.content) for c, r in turn.superseded_results])
        await approval_agent(turn)

    async with open_runtime(agent) as runtime:
        session = await runtime.create_session()
        frames = await collect_frames(session.stream("go", message_id="m"))
        await collect_frames(session.resume(frames[-1].payload["interrupt_id"], "approve"))
        frames = await collect_frames(session.stream("again", rewind_to="m"))
        assert frames[0].payload == [["refund", '{"refunded":5}']]


async def test_an_errors_code_and_retry_after_reach_the_client():
    async def agent(turn):
        raise TurnError("busy", code="quota", retry_after=3)

    async with open_runtime(agent) as runtime:
        (frame,) = await collect_frames(runtime.one_shot("go"))
        assert (frame.payload["code"], frame.payload["retry_after"]) == ("quota", 3)


async def test_a_file_belongs_to_its_owner_and_lasts_while_it_is_referred_to(autojump_clock):
    async def agent(turn):
        file = await turn.read_file(turn.attachment_ids[0])
        await turn.emit(f"{file.name} {file.media_type} {len(file)}")

    async with open_runtime(agent) as runtime:
        options = {"name": "a.txt", "media_type": "Text/Plain; charset=utf-8", "user": "ann"}
        used, unused = [await runtime.files.upload(bytes(600_000), **options) for _ in range(2)]
        with pytest.raises(NotFound):
            await collect_frames(runtime.one_shot("", [used.id], user="bob"))
        session = await runtime.create_session(user="ann")
        frames = await collect_frames(session.stream("", [used.id]))
        assert get_payloads(frames) == ["a.txt text/plain 600000"]
        await trio.sleep(25 * 3600)
        with pytest.raises(NotFound):
            await runtime.files.get_info(unused.id, user="ann")
        assert await runtime.files.get_info(used.id, user="ann") == used
        await session.delete()
        assert await runtime.store.list_files("ann", 9) == []


async def test_equal_inline_files_are_stored_once_and_an_oversized_one_not_at_all():
    async with open_runtime(echo_agent, max_file_bytes=10) as runtime:
        first, second = [await runtime.files.upload(b"a", deduplicate=True) for _ in range(2)]
        with pytest.raises(TooLarge, match="max_file_bytes"):
            await runtime.files.upload(bytes(11))
        assert (
            [each.id for each in await runtime.store.list_files(None, 9)]
            == [first.id]
            == [second.id]
        )


async def test_retention_deletes_only_sessions_that_were_not_used(autojump_clock):
    async with open_runtime(echo_agent, retention_days=1) as runtime:
        await runtime.create_session()
        used = await runtime.create_session(user="ann")
        await trio.sleep(20 * 3600)
        await collect_frames(used.stream("a"))
        await trio.sleep(5 * 3600)
        page = await runtime.list_all_sessions()
        assert [(user, info.id) for user, info in page.sessions] == [("ann", used.id)]
