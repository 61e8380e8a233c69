"""Wrappers preserve an agent's `prepare`, `check_arguments` and `sampling_fields`."""

import functools
import sys
import types

import pytest

from trioflux import InvalidRequest, ToolCall, asyncio_agent
from trioflux.cli.agent_options import build_agent
from trioflux.models.scripted import ScriptedModel
from trioflux.session.agent import get_agent_attributes
from trioflux.testing import Approve, run_agent


class AgentWithAttributes:
    sampling_fields = frozenset({"seed"})
    prepare_count = 0

    async def prepare(self, resources):
        self.prepare_count += 1

    def check_arguments(self, name, arguments):
        raise InvalidRequest(f"{name} refuses {arguments}")

    async def __call__(self, turn):
        await turn.end_step([call := ToolCall("c", "pay")])
        await turn.interrupt(call)


def decorate(agent):
    @functools.wraps(agent)
    async def call_agent(turn):
        await agent(turn)

    return call_agent


WRAPPERS = {
    "none": lambda agent: agent,
    "asyncio_agent": asyncio_agent,
    "partial": functools.partial,
    "wraps": decorate,
    "nested": lambda agent: functools.partial(decorate(asyncio_agent(functools.partial(agent)))),
}


@pytest.fixture(params=["embedded", "command"])
def load_agent(request, monkeypatch):
    def load_from_module(agent):
        monkeypatch.setattr(sys, "path", sys.path[:])
        monkeypatch.setitem(sys.modules, "user_module", types.SimpleNamespace(agent=agent))
        return build_agent("user_module:agent")

    return load_from_module if request.param == "command" else lambda agent: agent


@pytest.mark.parametrize("wrapper_name", WRAPPERS)
def test_wrapper_preserves_attributes(wrapper_name, load_agent):
    inner = AgentWithAttributes()
    agent = load_agent(WRAPPERS[wrapper_name](inner))
    with pytest.raises(InvalidRequest, match="pay refuses"):
        run_agent(agent, "hi", Approve({"amount": 1}))
    assert inner.prepare_count == 1
    assert get_agent_attributes(agent).sampling_fields == {"seed"}


def test_demo_agent_has_all_attributes():
    attributes = get_agent_attributes(agent := build_agent())
    assert attributes.prepare == agent.prepare
    assert attributes.sampling_fields == ScriptedModel.sampling_fields
    with pytest.raises(InvalidRequest, match="subject"):
        run_agent(agent, "email", Approve({"to": "a@example.com"}))
