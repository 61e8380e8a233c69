"""Choosing the agent from the command line."""

import sys

import click
import pytest

from support.turns import run_single_turn
from support.upstream import open_model_server
from trioflux import ConfigError
from trioflux.cli.agent_options import agent_options, build_agent
from trioflux.testing import run_agent

USER_MODULE_SOURCE = """
import trioflux

async def agent(turn): await turn.emit("mine")
async def load(id, turn): return id
async def two(turn, other): ...
async def yields(turn): yield "a"
def plain(turn): ...

@trioflux.tool
def add(a: int, b: int): return a + b
also_add = add
"""
MODEL_OPTIONS = ("--model", "m", "--base-url", "http://model.invalid/v1")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(USER_MODULE_SOURCE)
    (tmp_path / "broken.py").write_text("import not_installed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    for name in ("OPENAI_API_KEY", "TRIOFLUX_MODEL_KEY"):
        monkeypatch.delenv(name, raising=False)
    yield
    sys.modules.pop("mine", None)


@click.command(context_settings={"auto_envvar_prefix": "TRIOFLUX"})
@click.argument("target", required=False)
@agent_options
def command(target, **options):
    return build_agent(target, **options)


def build_from_arguments(*arguments):
    return command.main(list(arguments), standalone_mode=False)


@pytest.mark.parametrize("target", ["mine:agent", "mine.py:agent", "./mine.py:agent"])
def test_user_agent_is_imported_from_the_current_directory(target):
    assert run_agent(build_from_arguments(target), "hi")[0].text == "mine"


def test_default_agent_is_the_demo():
    assert "scripted demo" in run_agent(build_from_arguments(), "hi")[0].text


async def test_model_options_configure_the_built_in_agent(monkeypatch):
    monkeypatch.setenv("TRIOFLUX_MODEL_HEADER", "X-A: one two\nX-B: 3")
    monkeypatch.setenv("TRIOFLUX_MODEL_KEY", "the-key")
    async with open_model_server() as upstream:
        agent = build_from_arguments(
            *("--model", "m", "--base-url", upstream.url, "--api", "Anthropic", "--system", "S"),
            *("--tools", "mine", "--tools", "trioflux.examples.support", "--max-steps", "3"),
            *("--model-field", "temperature=0.5", "--model-field", 'thinking={"type": "adaptive"}'),
            *("--model-field", "tier=a=b", "--attachments", "mine:load", "--model-retries", "0"),
        )
        assert (await run_single_turn(agent)).text == "Hello world"
    [request] = upstream.requests
    fields = {"system": "S", "temperature": 0.5, "thinking": {"type": "adaptive"}, "tier": "a=b"}
    assert request.json.items() >= fields.items()
    assert request.headers.items() >= {"x-a": "one two", "x-b": "3", "x-api-key": "the-key"}.items()
    assert [tool["name"] for tool in request.json["tools"]] == ["add", "look_up_order", "refund"]
    assert (agent.max_steps, agent.attachments.__name__) == (3, "load")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["mine"], "expected MODULE:AGENT"),
        (["absent:agent"], "no module 'absent'"),
        ([".mine:agent"], "no module '.mine'"),
        (["mine:absent"], "has no 'absent'"),
        (["mine:plain"], "is not an agent"),
        (["mine:trioflux"], "is not an agent"),
        (["mine:yields"], "turn.emit"),
        (["mine:two"], "one argument"),
        (["mine:agent", "--model", "m"], "only the built-in agent takes --model"),
        (["--tools", "mine"], "--model NAME is needed with --tools"),
        (["--model", "m"], "OPENAI_API_KEY"),
        ([*MODEL_OPTIONS, "--tools", "json"], "no function decorated"),
        ([*MODEL_OPTIONS, "--attachments", "mine:plain"], "async def"),
        ([*MODEL_OPTIONS, "--model-field", "hot"], "NAME=VALUE"),
        ([*MODEL_OPTIONS, "--model-field", "a={b: 1}"], "JSON is malformed"),
        ([*MODEL_OPTIONS, "--max-steps", "0"], "max_steps"),
    ],
)
def test_invalid_options_raise_config_error(arguments, expected):
    with pytest.raises(ConfigError, match=expected):
        build_from_arguments(*arguments)


def test_import_error_inside_the_module_propagates():
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        build_from_arguments("broken:agent")
