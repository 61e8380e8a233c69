"""A real server, and a model server that replies with the script that each message names."""

import json
import os
from collections import defaultdict
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import trio

import trioflux
from support.requirements import find_executable, skip_or_fail
from support.server import serve_app
from support.upstream import Call, Error, Finish, Think, ThreadSafeEvent, open_model_server
from trioflux.web import create_app

TEST_DIRECTORY = Path(__file__).parent


class ScriptedService:
    """A message is `SCRIPT KEY`. The key isolates one test's gates and payments from another's."""

    def __init__(self):
        self.gates = defaultdict(ThreadSafeEvent)
        self.payments = defaultdict(list)
        self.requests = {}
        self.results = {}

    def build_reply(self, request):
        messages = request.json["messages"]
        user_message = next(message for message in reversed(messages) if message["role"] == "user")
        content = user_message["content"]
        if isinstance(content, list):
            content = " ".join(part.get("text", "") for part in content).strip()
        # Instructions and context come before the user's own text.
        script, _, key = content.rpartition("\n\n")[2].partition(" ")
        self.requests[key] = request
        gated_reply = ["before ", self.gates[key], "after"]
        if messages[-1]["role"] == "tool":
            results = [message["content"] for message in messages if message["role"] == "tool"]
            self.results[key] = results
            return gated_reply if script == "pay-hold" else ["All ", "settled."]

        def build_pay_call(amount):
            return Call("pay", {"key": key, "amount": amount})

        def build_research_call(task):
            return Call("research", {"task": f"{task} {key}"})

        return {
            "select": [Call("get_selection", {})],
            "select-pay": [Call("get_selection", {}), build_pay_call(1), Call("get_selection", {})],
            "locate": [
                Call("locate", {"city": "Oslo"}),
                Call("look", {"item": "tea"}),
                Call("locate", {"city": "Rome"}),
            ],
            "ask": [Call("ask_user", {"question": "Which?", "choices": ["tea", "gold"]})],
            "report": ["Reporting.", Call("report", {})],
            "delegate": [build_research_call("hold"), build_research_call("look")],
            "delegate-pay": [build_research_call("pay"), build_research_call("pay")],
            "pay-delegate": [build_pay_call(1), build_research_call("pay")],
            "echo-prompt": [
                json.dumps([[message["role"], message["content"]] for message in messages])
            ],
            "think": [Think("Hm"), Think("m."), "Yes", "."],
            "fail": ["So far", Error("the model failed")],
            "truncate": ["Too lo", Finish("length")],
            "hold": gated_reply,
            "look": ["Looking.", Call("look", {"item": "tea"}), Call("look", {"item": "gold"})],
            "pay": ["Paying.", build_pay_call(2**60 + 1)],
            "pay-hold": [
                Think("Hm."),
                "Paying.",
                build_pay_call(1),
                Call("look", {"item": "tea"}),
                build_pay_call(2),
            ],
        }.get(script, ["第三 ", '"a"\n\ndata: [DONE]\r\n', "\u2028🙂"])

    def create_agent(self, base_url, **model_options):
        @trioflux.tool
        async def look(item: str) -> dict:
            """Find an item."""
            if item == "gold":
                raise trioflux.ToolError("there is no gold")
            return {"item": item, "stock": 3}

        @trioflux.tool(needs_approval=True)
        async def pay(key: str, amount: int) -> str:
            """Pay."""
            self.payments[key].append(amount)
            return "paid"

        @trioflux.tool(runs_on="client")
        def get_selection() -> str:
            """Return the text that the user has selected."""

        @trioflux.tool
        async def report(turn: trioflux.Turn) -> dict:
            """Emit data, a source and state, and return the turn's context."""
            for percent in (50, 100):
                await turn.emit_data("progress", {"percent": percent}, id="job")
            await turn.emit_source("https://example.com/tea", "Tea")
            turn.state["todos"] = ["brew"]
            return {"context": turn.context}

        model = trioflux.OpenAIModel("m", base_url=base_url, **model_options)
        researcher = trioflux.ModelAgent(model, tools=[look, pay])
        research = trioflux.subagent(researcher, name="research", description="Research a task.")
        tools = [look, pay, get_selection, report, research, trioflux.ask_user]
        return trioflux.ModelAgent(model, system="server prompt", tools=tools)

    def add_control_routes(self, app):
        @app.get("/control/release/<key>")
        async def release_gate(key):
            self.gates[key].set()
            return {}

        @app.get("/control/closed/<key>")
        async def wait_until_closed(key):
            await self.requests[key].closed.wait()
            return {}

        @app.get("/control/detached/<id>")
        async def wait_until_detached(id):
            while self.server.runtime.session(id).statistics().readers:
                await trio.sleep(0.005)
            return {}

        @app.get("/control/results/<key>")
        async def get_results(key):
            return self.results[key]

        @app.get("/control/payments/<key>")
        async def get_payments(key):
            return self.payments[key]


@asynccontextmanager
async def _open_scripted_service(model_options=None, **options):
    service = ScriptedService()
    async with open_model_server(service.build_reply) as service.upstream:
        agent = service.create_agent(service.upstream.url, **(model_options or {}))
        app = create_app(agent, **{"store": "memory", "drain_seconds": 0, **options})
        service.add_control_routes(app)
        async with serve_app(app) as service.server:
            service.url = service.server.url
            yield service


@pytest.fixture
def open_scripted_service():
    return _open_scripted_service


@pytest.fixture(scope="session")
def node():
    path = find_executable("node")
    if not (TEST_DIRECTORY / "node_modules").exists():
        skip_or_fail("needs `npm install` in tests/web/protocols")
    return path


@pytest.fixture
def run_node(node):
    async def run(*arguments, stdin=b"", **env):
        result = await trio.run_process(
            [node, *arguments],
            cwd=TEST_DIRECTORY,
            env=os.environ | env,
            stdin=stdin,
            capture_stdout=True,
            capture_stderr=True,
            check=False,
        )
        assert result.returncode == 0, (result.stdout + result.stderr).decode()
        return result.stdout.decode()

    return run
