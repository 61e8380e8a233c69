"""Prints `release-0.1.0.sql`. Run it in an empty directory, with release 0.1.0 on PYTHONPATH."""

import os
import sqlite3

import trio

from trioflux import ToolCall, open_runtime


async def run_agent(turn):
    if turn.content == "fraction":
        usage = turn.meter()
        usage.input_tokens, usage.output_tokens = 3, 1.25
        return await turn.emit("Counted.")
    await turn.emit("Checking.")
    await turn.end_step([call := ToolCall("c1", "refund", {"amount": 5})])
    if turn.content == "approval":
        await turn.interrupt(call)
    turn.begin_call(call)
    await turn.emit("Working.")
    if turn.content == "cut":
        await trio.sleep_forever()
    await turn.add_result(call, "refunded")
    await turn.emit("Done.")


async def main():
    async with open_runtime(run_agent, store="db", replay_seconds=1e10) as runtime:
        await runtime.create_session(user=42, id="owner")  # 0.1.0 cannot read it back
        for name in ("approval", "fraction", "interleaved", "cut"):
            session = await runtime.create_session(user="ann", id=name)
            async with session.stream(name) as frames:
                async for frame in frames:
                    if name == "cut" and frame.payload == "Working.":
                        print_database()
                        os._exit(0)


def print_database():
    db = sqlite3.connect("db")
    for name in ("application_id", "user_version"):
        print(f"PRAGMA {name} = {db.execute(f'PRAGMA {name}').fetchone()[0]};")
    print(*db.iterdump(), sep="\n", flush=True)


trio.run(main)
