"""Helpers that run turns through the embedded API, against a scripted model server."""

import contextlib

import attrs

import trioflux
from support.upstream import Upstream, open_model_server
from trioflux.agents import ModelAgent
from trioflux.models import OpenAIModel
from trioflux.testing import Result


async def read_turn(session, stream):
    async with stream as reader:
        frames = [frame async for frame in reader]
    return Result(frames, await session.messages(), 0)


async def send_message(session, content="hi", *attachment_ids):
    return await read_turn(session, session.stream(content, attachment_ids))


async def run_single_turn(agent, content="hi", **limits):
    async with trioflux.open_runtime(agent, **limits) as runtime:
        return await send_message(await runtime.create_session(), content)


@attrs.frozen
class SessionHarness:
    upstream: Upstream
    runtime: trioflux.Runtime
    session: trioflux.Session

    async def send_message(self, content="hi", *attachment_ids):
        return await send_message(self.session, content, *attachment_ids)

    @property
    def last_prompt_messages(self):
        """The messages of the latest request to the model."""
        return self.upstream.requests[-1].json["messages"]


@contextlib.asynccontextmanager
async def open_test_session(
    *replies, api=OpenAIModel, model=None, limits=None, history=(), **options
):
    """`model` holds the model's keywords, and the other keywords are the agent's."""
    async with open_model_server(*replies) as upstream:
        agent = ModelAgent(api("m", base_url=upstream.url, **model or {}), **options)
        async with trioflux.open_runtime(agent, **limits or {}) as runtime:
            yield SessionHarness(upstream, runtime, await runtime.create_session(history=history))
