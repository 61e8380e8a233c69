"""Helpers for testing agents and tools: a scripted model, and a runner with a mock clock."""

from trioflux.models.scripted import Call, Fail, Pause, ScriptedModel, Think
from trioflux.testing.crashes import Crash
from trioflux.testing.inputs import Answer, Approve, Reject, Send, Steer, Upload
from trioflux.testing.result import Result
from trioflux.testing.runner import run_agent

__all__ = [
    "Answer",
    "Approve",
    "Call",
    "Crash",
    "Fail",
    "Pause",
    "Reject",
    "Result",
    "ScriptedModel",
    "Send",
    "Steer",
    "Think",
    "Upload",
    "run_agent",
]
