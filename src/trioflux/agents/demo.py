"""The scripted agent that `trioflux serve` runs by default."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime

from trioflux.agents.model_agent import ModelAgent
from trioflux.agents.tools.functions import tool
from trioflux.core.messages import Message
from trioflux.models.prompt import Prompt
from trioflux.models.scripted import Call, Fail, ScriptedModel, Step, generate_word_steps

_WELCOME = """\
Hello! I am trioflux's **scripted demo agent**, not a language model. Send one of these words:

- **markdown** for a table and some code
- **think** for reasoning before the answer
- **time** for a tool call
- **email** for a tool call that needs your approval
- **count** for a long answer to stop, reload or disconnect in
- **fail** for an error in mid-answer

For a real model, run `trioflux serve --model NAME --base-url URL`."""

_MARKDOWN = """\
## An agent is one function

This scripted demo streams *Markdown* a word at a time, as a model would.

```python
async def shout(turn: trioflux.Turn) -> None:
    for word in turn.content.split():
        await turn.emit(word.upper() + " ")
```

| If you… | then the turn… |
|---|---|
| lose the connection | runs on, and you miss nothing |
| press stop | ends at once, with its tools |
| read slowly | waits for you |

> Serve it with `trioflux serve module:shout`."""

_REASONING = (
    "The user wants to see reasoning. It comes first, in frames of its own, then the answer."
)


@tool
async def current_time() -> str:
    """Return the current time on the server."""
    return datetime.now(UTC).strftime("%H:%M:%S UTC")


@tool(needs_approval=True)
async def send_email(to: str, subject: str) -> str:
    """Pretend to send an email."""
    return f"pretended to send “{subject}” to {to}"


def _generate_steps(prompt: Prompt) -> Iterator[Step]:
    last_message = prompt.messages[-1]
    if last_message.role == "tool":
        yield from generate_word_steps(_describe_result(last_message))
        return
    words = set(re.findall(r"[a-z]+", last_message.content[:1000].lower()))
    if words & {"email", "approval", "approve"}:
        yield from generate_word_steps(
            "This scripted demo would like to send an email, if you agree."
        )
        yield Call("send_email", {"to": "team@example.com", "subject": "Hello from trioflux"})
    elif words & {"time", "tool", "tools"}:
        yield from generate_word_steps("This scripted demo will ask the clock.")
        yield Call("current_time")
    elif words & {"think", "reason", "reasoning"}:
        yield from generate_word_steps(_REASONING, thinking=True)
        yield from generate_word_steps(
            "That was reasoning, though in this demo it is as scripted as the rest."
        )
    elif words & {"markdown", "code", "table"}:
        yield from generate_word_steps(_MARKDOWN)
    elif words & {"count", "long"}:
        numbers = ", ".join(map(str, range(1, 601)))
        yield from generate_word_steps(
            f"This scripted demo counts for 30 seconds: {numbers}.", seconds=0.05
        )
    elif words & {"fail", "error"}:
        yield from generate_word_steps(
            "This scripted demo is about to fail. The text so far is kept, and"
        )
        yield Fail("the demo agent failed because you asked it to")
    else:
        yield from generate_word_steps(_WELCOME)


def _describe_result(result: Message) -> str:
    if result.status == "rejected":
        return "You said no, so the tool did not run."
    # With modified_args, a notice for the model precedes the result.
    return f"The tool answered: {result.content.splitlines()[-1]}."


agent = ModelAgent(ScriptedModel(_generate_steps, record=False), tools=[current_time, send_email])
