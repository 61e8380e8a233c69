"""`trioflux.subagent`: an agent as the tool of another."""

from math import inf

import msgspec

from trioflux.agents.tools.base import Arguments, Tool, ToolError, create_struct_check
from trioflux.core.errors import ConfigError, TurnError
from trioflux.core.messages import ToolCall
from trioflux.session.agent import get_agent_attributes
from trioflux.session.turn import Agent, Turn

_SCHEMA = {
    "type": "object",
    "properties": {
        "task": {
            "type": "string",
            "description": "The complete task. The agent does not see this conversation.",
        }
    },
    "required": ["task"],
    "additionalProperties": False,
}


class _SubagentArguments(msgspec.Struct, forbid_unknown_fields=True):
    task: str


def subagent(
    agent: Agent,
    *,
    name: str,
    description: str,
    needs_approval: bool = False,
    timeout_seconds: float = inf,
) -> Tool:
    """Return a tool that runs `agent` on its argument `task`, and returns the agent's final text.

    Args:
        agent: Any agent. If it is resumable, it continues after a crash.
        name: The tool's name.
        description: The description that the model receives.
        needs_approval: Whether starting the agent requires approval.
        timeout_seconds: The time limit per call. By default, only `max_wall_seconds` applies.

    Raises:
        ConfigError: If `agent` is not callable, or `name` or `timeout_seconds` is invalid.
    """
    if not callable(agent):
        raise ConfigError(f"subagent expects an async function of a turn, not {agent!r}")

    async def run_child(turn: Turn, arguments: Arguments, call: ToolCall) -> str:
        try:
            return await turn.run_subagent(call, agent, arguments["task"])
        except TurnError as error:
            raise ToolError(f"The sub-agent failed: {error.message}") from None

    attributes = get_agent_attributes(agent)
    return Tool(
        name,
        description,
        _SCHEMA,
        run=run_child,
        takes_call=True,
        check=create_struct_check(_SubagentArguments),
        needs_approval=needs_approval,
        timeout_seconds=timeout_seconds,
        idempotent=attributes.resumable,
        prepare=attributes.prepare,
    )
