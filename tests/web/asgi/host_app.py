"""A FastAPI app that mounts trioflux. The tests serve it in a process."""

from contextlib import asynccontextmanager

import anyio
from fastapi import FastAPI, HTTPException

import trioflux
from support.agents import ControllableAgent, counting_agent, echo_agent

controllable_agent = ControllableAgent()


async def agent(turn):
    if turn.content[0].isdigit():
        await counting_agent(turn)
    else:
        await controllable_agent(turn)


async def authenticate(request):
    user = request.headers.get("X-User")
    if user == "banned":
        raise HTTPException(403, "this account is closed")
    # anyio binds the lock to the event loop of the host's lifespan.
    async with request.scope["state"]["lock"]:
        await anyio.sleep(0)
        assert anyio.lowlevel.current_token() == request.scope["state"]["loop_token"]
    return user


chat = trioflux.web.create_asgi_app(
    agent, authenticate=authenticate, store="memory", drain_seconds=1, stall_seconds=2
)
unauthenticated = trioflux.web.create_asgi_app(echo_agent, store="memory")


@asynccontextmanager
async def lifespan(app):
    async with chat.lifespan(app), unauthenticated.lifespan(app):
        yield {"lock": anyio.Lock(), "loop_token": anyio.lowlevel.current_token()}
    print("the host's lifespan ended", flush=True)


api = FastAPI(lifespan=lifespan)
api.mount("/agent", chat)
api.mount("/local", unauthenticated)
api.mount("/forgotten", trioflux.web.create_asgi_app(echo_agent, store="memory"))


@api.get("/progress")
async def get_progress():
    return {"running": controllable_agent.running, "emitted": controllable_agent.emitted}
