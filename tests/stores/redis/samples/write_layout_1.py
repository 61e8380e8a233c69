"""Writes redis-layout-1.jsonl with release 0.1.0. Run it from the repository's root:

git archive 406b0d2 src | tar -x -C DIRECTORY
PYTHONPATH=DIRECTORY/src:tests python tests/stores/redis/samples/write_layout_1.py
"""

import json
from pathlib import Path

import trio

import trioflux
from support.agents import approval_agent
from support.observation import collect_frames
from support.redis_server import RedisServer


async def agent(turn):
    if turn.content == "hang":
        await turn.emit("so far")
        await trio.sleep_forever()
    elif turn.content == "refund":
        await approval_agent(turn)
    else:
        for part in turn.content.split("|"):
            await turn.emit(part)


def generate_commands(client):
    """Yield the commands that restore the database."""
    for key in sorted(client.keys()):
        match client.type(key):
            case "string":
                yield ["SET", key, client.get(key)]
            case "hash":
                yield from (["HSET", key, *item] for item in client.hgetall(key).items())
            case "list":
                yield from (["RPUSH", key, item] for item in client.lrange(key, 0, -1))
            case "zset":
                for member, score in client.zrange(key, 0, -1, withscores=True):
                    yield ["ZADD", key, repr(score), member]
            case "stream":
                for entry_id, fields in client.xrange(key):
                    yield ["XADD", key, entry_id, *fields.popitem()]
            case key_type:
                raise ValueError(f"key {key!r} has the unexpected type {key_type!r}")


async def write_sample(redis):
    async with trioflux.open_runtime(agent, store=redis.url, replay_seconds=1e10) as runtime:
        waiting = await runtime.create_session(id="waiting", user="ann")
        await collect_frames(waiting.stream("one|第二", turn_id="first"))
        await collect_frames(waiting.stream("refund", turn_id="second"))
        await waiting.stop("early")
        cut = await runtime.create_session(id="cut")
        async with cut.stream("hang", turn_id="t") as reader:
            await anext(reader)
            commands = list(generate_commands(redis.client))  # what a crash here would leave
            await cut.stop()
    return "".join(json.dumps(command, ensure_ascii=False) + "\n" for command in commands)


if __name__ == "__main__":
    with RedisServer(decode_responses=True) as server:
        sample = trio.run(write_sample, server)
    Path(__file__).with_name("redis-layout-1.jsonl").write_text(sample, "utf-8")
