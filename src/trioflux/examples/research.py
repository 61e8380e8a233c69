"""A research assistant: an upload, a question, a todo list, parallel sub-agents and citations.

    trioflux serve trioflux.examples.research:agent

Attach a text file, send any message, answer the question, and steer the turn while it researches.
Both models are scripted, so it needs no API key. Replace them to use a real model.
"""

from collections.abc import Iterator
from itertools import takewhile

import trio

import trioflux
from trioflux.models import Prompt
from trioflux.models.scripted import Call, ScriptedModel, Step, generate_word_steps

# The URL and the summary of each topic's document.
LIBRARY = {
    "Trio": (
        "https://trio.readthedocs.io/en/stable/reference-core.html",
        "Trio runs tasks in nurseries. Cancelling a nursery cancels all of its tasks.",
    ),
    "SSE": (
        "https://html.spec.whatwg.org/multipage/server-sent-events.html",
        "SSE streams events over HTTP. A client resumes with the Last-Event-ID header.",
    ),
    "SQLite": (
        "https://www.sqlite.org/wal.html",
        "SQLite can keep a write-ahead log. Readers then do not block the writer.",
    ),
}


async def _set_todo(turn: trioflux.Turn, topic: str, *, is_done: bool) -> None:
    turn.state.setdefault("todos", {})[topic] = is_done
    await turn.emit_data("todo", {"topic": topic, "done": is_done}, id=topic)


@trioflux.tool(idempotent=True)
async def write_todos(topics: list[str], turn: trioflux.Turn) -> str:
    """Replace the todo list with the topics to research."""
    turn.state["todos"] = {}
    for topic in topics:
        await _set_todo(turn, topic, is_done=False)
    return "Saved."


@trioflux.tool(idempotent=True)
async def search(topic: str, turn: trioflux.Turn) -> str:
    """Read the library's document on a topic, and mark the topic as done."""
    if topic not in LIBRARY:
        raise trioflux.ToolError(f"the library's topics are: {', '.join(LIBRARY)}")
    url, summary = LIBRARY[topic]
    await trio.sleep(2)  # simulates a search engine's latency
    await turn.emit_source(url, topic)
    await _set_todo(turn, topic, is_done=True)
    return summary


def _generate_researcher_steps(prompt: Prompt) -> Iterator[Step]:
    if (last_message := prompt.messages[-1]).role == "user":
        yield Call("search", {"topic": last_message.content})
    else:
        yield from generate_word_steps(last_message.content)


def _generate_assistant_steps(prompt: Prompt) -> Iterator[Step]:
    # The messages since the previous report, which is a reply with no tool calls.
    recent = takewhile(lambda m: m.role != "assistant" or m.tool_calls, reversed(prompt.messages))
    messages = list(recent)[::-1]
    results = {message.name: message.content for message in messages if message.role == "tool"}
    if "ask_user" not in results:
        question = "How long should the report be?"
        yield Call("ask_user", {"question": question, "choices": ["Short", "Long"]})
    elif "write_todos" not in results:
        yield Call("write_todos", {"topics": list(LIBRARY)})
    elif "research" not in results:
        yield from (Call("research", {"task": topic}) for topic in LIBRARY)
    else:
        findings = [message.content for message in messages if message.name == "research"]
        if results["ask_user"].lower() == "short":
            findings = [finding.partition(". ")[0] + "." for finding in findings]
        lines = [f"- {finding}" for finding in findings]
        if file_count := len(prompt.attachments):
            lines.append(f"\nUploaded files read: {file_count}.")
        lines += [f"\nYou added: {m.content}" for m in messages[1:] if m.role == "user"]
        yield from generate_word_steps("\n".join(lines))


researcher = trioflux.ModelAgent(
    ScriptedModel(_generate_researcher_steps, record=False),
    system="Search for the topic, and summarize what you find.",
    tools=[search],
)

agent = trioflux.ModelAgent(
    ScriptedModel(_generate_assistant_steps, record=False),
    system="Ask how long the report should be, write a todo list, then research it in parallel.",
    tools=[
        trioflux.ask_user,
        write_todos,
        trioflux.subagent(researcher, name="research", description="Research one topic."),
    ],
)
