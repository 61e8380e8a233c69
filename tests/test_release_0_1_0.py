"""The public interface that the docs of release 0.1.0 show. Entries are never edited or removed.

The module uses only documented names and no test helpers, so it also runs on that release's source.
"""

import inspect
import json
import logging
import re
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

import httpx
import hypercorn.config
import hypercorn.trio
import pytest
import trio
from click.testing import CliRunner
from quart_trio import QuartTrio

import trioflux
from trioflux.client import classify_error, open_client
from trioflux.testing import (
    Approve,
    Call,
    Fail,
    Pause,
    Reject,
    ScriptedModel,
    Send,
    Think,
    run_agent,
)

ROOT = Path(__file__).resolve().parents[1]
JWT_SECRET = "s" * 32

MODULE_NAMES = {
    "trioflux": """
        AnthropicModel Conflict Forbidden Gone Image InvalidRequest McpServer Message ModelAgent
        NotFound OpenAIModel RateLimited TooLarge Tool ToolCall ToolError Toolbox TriofluxError Turn
        TurnError TurnReport Unauthorized Unavailable Usage asyncio_agent open_runtime tool""",
    "trioflux.client": "ConnectionLost HistoryFrame UnexpectedReply classify_error open_client",
    "trioflux.examples.support": "agent",
    "trioflux.models": "Model",
    "trioflux.stores.redis": "RedisStore",
    "trioflux.testing": "Approve Call Fail Pause Reject ScriptedModel Send Think run_agent",
    "trioflux.web": "create_app create_blueprint",
}
LIMIT_DEFAULTS = {
    "max_wall_seconds": 600,
    "detach_seconds": 120,
    "stall_seconds": 60,
    "heartbeat_seconds": 15,
    "replay_seconds": 300,
    "drain_seconds": 25,
    "lease_seconds": 10,
    "max_turn_bytes": 64 * 2**20,
    "max_event_bytes": 16 * 2**20,
    "max_memory_bytes": 2**30,
    "max_queued_turns": 16,
    "max_live_turns": 4096,
    "max_turns_per_minute": 600,
    "max_readers": 1024,
}
# Each option with a value other than its default. None marks a flag.
SERVE_OPTIONS = {
    **{f"--{name.replace('_', '-')}": "7" for name in LIMIT_DEFAULTS},
    "--allow-forgetful-redis": None,
    "--allow-host": "chat.example",
    "--allow-origin": "https://app.example",
    "--allow-unauthenticated-network": None,
    "--api": "anthropic",
    "--attachments": "module:load",
    "--base-url": "http://127.0.0.1:8080/v1",
    "--certfile": __file__,
    "--host": "localhost",
    "--jwks-url": "https://issuer.example/keys",
    "--jwt-audience": "audience",
    "--jwt-issuer": "issuer",
    "--jwt-secret": JWT_SECRET,
    "--keep-alive-seconds": "7",
    "--keyfile": __file__,
    "--max-body-bytes": "7",
    "--max-result-bytes": "7000",
    "--max-steps": "7",
    "--mcp": "command",
    "--mcp-needs-approval": "write_*",
    "--model": "name",
    "--model-field": "temperature=0",
    "--model-header": "Name:value",
    "--model-idle-seconds": "7",
    "--model-retries": "7",
    "--port": "7",
    "--store": "memory",
    "--system": "Be brief.",
    "--tools": "shop",
}
METRICS = """
    channel_blocked_seconds_total frames_total live_turns loop_lag_seconds paced readers
    replays_total stop_latency_seconds time_to_first_token_seconds tokens_total turns_total"""
SDK_DIRECTORY = "src/trioflux/web/static/sdk"
SDK_EXPORTS = "classifyStreamError createClient messageFrames recoverStream withAbortTimeout"
PATHS = [
    f"{SDK_DIRECTORY}/client.d.ts",
    f"{SDK_DIRECTORY}/client.js",
    f"{SDK_DIRECTORY}/package.json",
    "benchmarks/chaos/run",
    "benchmarks/clients.py",
    "benchmarks/run",
    "docs/deploy/Dockerfile",
    "docs/deploy/compose.yaml",
    "docs/deploy/nginx.conf",
    "tests/fuzz",
    "tests/models/real_model.py",
    "tests/run",
]


def assert_attributes(value, names):
    assert [name for name in names.split() if not hasattr(value, name)] == []


def assert_parameters(function, positional="", keywords=""):
    """Assert that `function` begins with the `positional` parameters and accepts `keywords`."""
    signature = inspect.signature(function)
    assert list(signature.parameters)[: len(positional.split())] == positional.split()
    signature.bind_partial(*positional.split(), **dict.fromkeys(keywords.split()))


def assert_keys(mapping, names):
    assert set(names.split()) <= set(mapping)


def load_command():
    return entry_points(group="console_scripts")["trioflux"].load()


def parse_arguments(subcommand, *arguments):
    return load_command().commands[subcommand].make_context(subcommand, list(arguments)).params


async def read_frames(stream):
    async with stream as reader:
        return [frame async for frame in reader]


async def echo_agent(turn):
    usage = turn.meter()
    usage.input_tokens, usage.output_tokens = 1, 2
    await turn.emit(turn.content)


@trioflux.tool(name="refund", description="Refund.", needs_approval=True, timeout_seconds=5)
async def refund(order: str) -> str:
    return f"refunded {order}"


@asynccontextmanager
async def serve_app(app):
    """Yield an HTTP client of `app`, which Hypercorn serves on loopback."""
    config = hypercorn.config.Config.from_mapping(bind="127.0.0.1:0", loglevel="WARNING")
    shutdown = trio.Event()
    async with trio.open_nursery() as nursery:
        serve = partial(hypercorn.trio.serve, app, config, shutdown_trigger=shutdown.wait)
        [url] = await nursery.start(serve)
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
            yield http
        shutdown.set()


def create_app(agent=echo_agent, **options):
    return trioflux.web.create_app(agent, store="memory", drain_seconds=0, **options)


@pytest.mark.parametrize("module", MODULE_NAMES)
def test_module_exports_its_documented_names(module):
    assert_attributes(import_module(module), MODULE_NAMES[module])


def test_importing_trioflux_defers_quart_until_web_is_used():
    code = "import sys, trioflux; assert 'quart' not in sys.modules; trioflux.web.create_app"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("path", PATHS)
def test_documented_file_exists(path):
    assert (ROOT / path).is_file()


def test_sdk_keeps_its_package_name_and_declared_exports():
    manifest = json.loads((ROOT / SDK_DIRECTORY / "package.json").read_text())
    declarations = (ROOT / SDK_DIRECTORY / "client.d.ts").read_text()
    assert manifest["name"] == "trioflux-client"
    assert_keys(re.findall(r"export function (\w+)", declarations), SDK_EXPORTS)


@pytest.mark.parametrize("option", SERVE_OPTIONS)
def test_serve_option_equals_its_environment_variable(option, monkeypatch):
    value = SERVE_OPTIONS[option]
    expected = parse_arguments("serve", option, *([] if value is None else [value]))
    assert expected != parse_arguments("serve")
    monkeypatch.setenv(f"TRIOFLUX_{option[2:].upper().replace('-', '_')}", value or "true")
    assert parse_arguments("serve") == expected


def test_serve_reads_the_agent_from_its_environment_variable(monkeypatch):
    expected = parse_arguments("serve", "module:agent")
    monkeypatch.setenv("TRIOFLUX_AGENT", "module:agent")
    assert parse_arguments("serve") == expected


def test_chat_takes_a_url_a_session_and_a_token(monkeypatch):
    arguments = ["http://127.0.0.1:8001", "--session", "id"]
    expected = parse_arguments("chat", *arguments, "--token", "secret")
    monkeypatch.setenv("TRIOFLUX_TOKEN", "secret")
    assert parse_arguments("chat", *arguments) == expected


async def test_token_command_prints_a_token_that_the_app_accepts(monkeypatch):
    monkeypatch.setenv("TRIOFLUX_JWT_SECRET", JWT_SECRET)
    token = CliRunner().invoke(load_command(), ["token", "user-1"]).stdout.strip()
    async with serve_app(create_app()) as http:
        assert (await http.get("/sessions")).status_code == 401
        response = await http.get("/sessions", headers={"Authorization": f"Bearer {token}"})
        assert response.status_code == 200


@pytest.mark.parametrize(
    ("class_name", "variable", "base_url"),
    [
        ("OpenAIModel", "TRIOFLUX_MODEL_KEY", "http://127.0.0.1:8080/v1"),
        ("OpenAIModel", "OPENAI_API_KEY", None),
        ("OpenAIModel", "DEEPSEEK_API_KEY", "https://api.deepseek.com/v1"),
        ("AnthropicModel", "ANTHROPIC_API_KEY", None),
    ],
)
async def test_model_sends_the_key_from_its_environment_variable(
    class_name, variable, base_url, monkeypatch
):
    monkeypatch.delenv("TRIOFLUX_MODEL_KEY", raising=False)
    monkeypatch.setenv(variable, "key-from-environment")
    requests = []

    def reject_request(request):
        requests.append(request)
        return httpx.Response(401)

    async with httpx.AsyncClient(transport=httpx.MockTransport(reject_request)) as client:
        model = getattr(trioflux, class_name)(
            "name",
            base_url=base_url,
            api_key=None,
            extra={"temperature": 0.2},
            headers={"X-Name": "value"},
            max_retries=0,
            idle_seconds=5,
            client=client,
        )
        async with trioflux.open_runtime(trioflux.ModelAgent(model)) as runtime:
            frames = await read_frames(runtime.one_shot("hi"))
    assert frames[-1].payload["code"] == "upstream_error"
    assert any("key-from-environment" in value for value in requests[0].headers.values())
    assert_attributes(model, "generate sampling_fields")
    assert_parameters(
        model.stream, "turn messages", "system tools attachments on_text on_reasoning quiet"
    )


def test_constructors_accept_their_documented_keywords():
    redis = import_module("trioflux.stores.redis")
    assert_parameters(redis.RedisStore, "url", "allow_forgetful")
    assert trioflux.Tool("name", "Text.", {"type": "object"}, run=refund).name == "name"
    assert_parameters(trioflux.Tool, "name description", "run check")
    assert_parameters(
        trioflux.ModelAgent, "model", "system tools max_steps max_result_bytes attachments"
    )
    assert_parameters(
        trioflux.McpServer, "", "needs_approval prefix env headers timeout_seconds start_seconds"
    )
    assert_parameters(open_client, "url", "token refresh_token http_client")
    assert Send("hi", ["file"], stop_after=1).stop_after == 1
    assert_parameters(Approve, "modified_args", "stop_after")
    assert_parameters(Reject, "", "stop_after")
    assert isinstance(trioflux.Image.from_bytes(b"\x89PNG", "image/png"), trioflux.Image)


def test_turn_has_its_documented_attributes():
    async def agent(turn):
        assert_attributes(
            turn,
            """add_result attachment_ids begin_call content decision done_fields end_step history
            id interrupt messages open_calls sampling session_id user""",
        )
        assert_attributes(turn.resources, "get")
        assert isinstance(turn.meter(), trioflux.Usage)
        await turn.emit_reasoning("a")
        await turn.emit_pieces([(True, "b"), (False, "c")])
        await turn.emit_custom({"d": 1})
        await turn.emit("e")

    for variant in (agent, trioflux.asyncio_agent(agent)):
        [result] = run_agent(variant, "hi", user="user-1", history=(), max_wall_seconds=60)
        assert (result.reason, result.text) == ("complete", "ce")
        assert result.payloads("reasoning") == ["a", "b"]
        assert result.payloads("custom") == [{"d": 1}]


def test_custom_tool_loop_runs_under_the_testing_helpers():
    script = [Think("Hm."), Pause(1), Call("refund", {"order": "A1"})]
    model, toolbox = ScriptedModel(script, "Done.", Fail("down")), trioflux.Toolbox([refund])

    async def agent(turn):
        await toolbox.run(turn)
        reply = await model.stream(turn, tools=[refund])
        assert_attributes(reply, "text finish")
        await turn.end_step(reply.calls, reply.provider_state)
        await toolbox.run(turn)

    agent.check_arguments = toolbox.check_arguments
    results = run_agent(agent, "Refund A1", Approve(), Send("Again"))
    assert [result.reason for result in results] == ["interrupt", "complete", "upstream_error"]
    assert_attributes(results[0], "ending frames messages seconds")
    assert_attributes(model.prompts[0], "attachments messages system tools")
    assert_keys(results[0].frames[-1].payload, "interrupt_id tool_call")
    assert_keys(results[0].payloads("turn.tool_call")[0], "id name arguments")
    assert_keys(results[1].payloads("turn.tool_result")[0], "id name result is_error")


async def test_runtime_has_its_documented_methods(caplog):
    caplog.set_level(logging.INFO, "trioflux")
    reports = []
    async with trioflux.open_runtime(echo_agent, store="memory", **LIMIT_DEFAULTS) as runtime:
        runtime.add_listener(reports.append)
        history = [trioflux.Message("user", "a"), trioflux.Message("assistant", "b")]
        await runtime.create_session(user="user-1", id="id", history=history)
        await runtime.get_session("id", user="user-1")
        assert len(await runtime.session("id", user="user-1").messages()) == 2
        assert_parameters(runtime.list_sessions, "", "user limit cursor")
        frames = await read_frames(runtime.one_shot("hi", history=history, user="user-1"))
        assert_keys(frames[-1].payload["usage"], "input_tokens output_tokens complete")
        assert_attributes(runtime.statistics(), "live_turns readers replays draining paced")
        await runtime.check_health()
        await runtime.drain()
        with pytest.raises(trioflux.Unavailable):
            await runtime.check_health()
    assert [type(report) for report in reports] == [trioflux.TurnReport]
    assert "trioflux" in {record.name for record in caplog.records}


async def test_session_has_its_documented_methods():
    async with trioflux.open_runtime(echo_agent) as runtime:
        session = await runtime.create_session()
        assert_parameters(
            session.stream,
            "content attachment_ids",
            "turn_id if_busy detach_seconds after message_id rewind_to history sampling",
        )
        assert_parameters(session.resume, "interrupt_id decision modified_args", "turn_id")
        assert_parameters(session.turn, "turn_id", "after")
        [first, last] = await read_frames(session.stream("hi"))
        assert (first.event_id, first.type, first.payload) == ("1", "content", "hi")
        assert await read_frames(session.attach(after=first.event_id)) == [last]
        assert await session.stop(turn_id="other") is False
        assert await session.ended_unread() is False
        assert_attributes(await session.info(), "id status turn_id last_event_id interrupt ending")
        assert_attributes(
            (await session.messages(last=1))[0],
            """role content id turn_id reasoning tool_calls attachment_ids tool_call_id name
            is_error decision modified_args event_id reason usage""",
        )
        assert_attributes(
            session.statistics(), "running queued_turns readers frames_in_channel agent_blocked"
        )
        await session.delete()
        with pytest.raises(trioflux.NotFound):
            await session.info()


async def test_python_client_has_its_documented_methods():
    async with serve_app(create_app()) as http, open_client(str(http.base_url)) as client:
        session = await client.create_session()
        assert_parameters(
            session.stream,
            "content attachment_ids",
            "turn_id if_busy detach_seconds rewind_to message_id stop_on_cancel on_parse_error",
        )
        assert_parameters(session.resume, "interrupt_id decision modified_args", "stop_on_cancel")
        async with session.stream("hi", turn_id="turn") as frames:
            assert [frame.type async for frame in frames] == ["content", "done"]
            assert (frames.turn_id, frames.last_event_id) == ("turn", "2")
        assert len(await read_frames(session.attach("1"))) == 1
        assert_attributes(await client.list_sessions(10, None), "sessions next_cursor")
        assert await session.stop("turn") is False
        assert (await session.info()).status == "done"
        assert [message.content for message in await session.messages(1)] == ["hi"]
        await session.delete()
        with pytest.raises(trioflux.NotFound) as caught:
            await client.session("absent").info()
        assert_attributes(classify_error(caught.value), "kind message retry_after")


async def test_session_routes():
    model = ScriptedModel(Call("refund", {"order": "A1"}), "Done.")
    async with serve_app(create_app(trioflux.ModelAgent(model, tools=[refund]))) as http:
        created = await http.post("/sessions")
        assert created.status_code == 201
        path = f"/sessions/{created.json()['id']}"
        stream = await http.post(f"{path}/stream", json={"content": "Refund A1"})
        assert_keys(stream.headers, "trioflux-turn-id trioflux-heartbeat-seconds")
        info = (await http.get(path)).json()
        assert_keys(
            info, "id status turn_id last_event_id interrupt ending title created_at updated_at"
        )
        decision = {"interrupt_id": info["interrupt"]["interrupt_id"], "decision": "approve"}
        assert "Done." in (await http.post(f"{path}/resume", json=decision)).text
        by_header = await http.get(f"{path}/stream", headers={"Last-Event-ID": "1"})
        assert by_header.text == (await http.get(f"{path}/stream?after=1")).text
        assert "id: 2\n" in by_header.text
        assert (await http.post(f"{path}/stop")).json() == {"stopped": False}
        assert len((await http.get(f"{path}/messages?last=1")).json()["messages"]) == 1
        turn = (await http.get(f"{path}/turn?after=0")).json()
        assert_keys(turn, "id first_event_id last_event_id ending messages")
        assert_keys((await http.get("/sessions?limit=1")).json(), "sessions next_cursor")
        assert (await http.delete(path)).status_code == 204
        assert (await http.get(path)).json()["error"]["code"] == "not_found"


async def test_other_routes():
    message = {"id": "m", "role": "user", "content": "hi"}
    ui_message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "hi"}]}
    run = {"threadId": "thread", "runId": "run"}
    mcp_call = {"name": "chat", "arguments": {"message": "hi"}}
    mcp_request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": mcp_call}
    routes = [
        ("GET", "/", None, "<html"),
        ("GET", "/client.js", None, "createClient"),
        ("GET", "/healthz", None, ""),
        ("POST", "/markdown", {"text": "*hi*", "final": True}, '"settled_lines"'),
        ("POST", "/chat", {"message": "hi"}, "data: [DONE]"),
        ("POST", "/chat", {"message": "hi", "stream": False}, '"usage"'),
        ("GET", "/v1/models", None, '"trioflux"'),
        ("POST", "/v1/chat/completions", {"model": "trioflux", "messages": [message]}, '"hi"'),
        ("POST", "/api/chat", {"id": "chat", "messages": [ui_message]}, "text-delta"),
        ("GET", "/api/chat/chat/stream", None, ""),
        ("POST", "/api/chat/chat/stop", {}, '"stopped"'),
        ("POST", "/ag-ui", {**run, "messages": [message]}, "RUN_FINISHED"),
        ("POST", "/ag-ui/stop", run, '"stopped"'),
        ("POST", "/mcp", mcp_request, '"structuredContent"'),
    ]
    headers = {"Accept": "application/json, text/event-stream"}
    async with serve_app(create_app()) as http:
        for method, path, body, expected_text in routes:
            response = await http.request(method, path, json=body, headers=headers)
            assert response.is_success and expected_text in response.text, (path, response.text)


async def test_metrics_keep_their_names_and_labels():
    async with serve_app(create_app()) as http:
        await http.post("/chat", json={"message": "hi"})
        text = (await http.get("/metrics")).text
    assert_keys(re.findall(r"^# TYPE trioflux_(\w+)", text, re.M), METRICS)
    assert 'trioflux_turns_total{reason="complete"}' in text
    assert "trioflux_tokens_total{kind=" in text


async def test_blueprint_mounts_under_a_prefix_and_exposes_its_runtime():
    async def authenticate(request):
        return request.headers.get("X-User")

    app = QuartTrio(__name__)
    options = {**LIMIT_DEFAULTS, "store": "memory", "max_body_bytes": 1000}
    blueprint = trioflux.web.create_blueprint(echo_agent, authenticate=authenticate, **options)
    app.register_blueprint(blueprint, url_prefix="/agent")
    second = trioflux.web.create_blueprint(echo_agent, name="second", store="memory")
    app.register_blueprint(second, url_prefix="/second")
    async with serve_app(app) as http:
        assert (await http.post("/agent/sessions")).status_code == 401
        created = await http.post("/agent/sessions", headers={"X-User": "user-1"})
        await app.extensions["trioflux"].runtime.get_session(created.json()["id"], user="user-1")
        assert (await http.post("/second/sessions")).status_code == 201
