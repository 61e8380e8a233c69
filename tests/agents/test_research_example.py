"""`trioflux.examples.research`, from the upload to the report."""

import pytest

from trioflux.examples.research import LIBRARY, agent
from trioflux.testing import Answer, Crash, Send, Steer, Upload, run_agent


@pytest.mark.parametrize("crashes", [[], [Crash(after_frames=12)]])
def test_report_has_upload_answer_todos_citations_and_steering(crashes):
    asked, report = run_agent(
        agent,
        Send("Research streaming", files=[Upload("notes.txt", b"my notes")]),
        Answer("Short", steering=[Steer("mention nginx", after=1)], crashes=crashes),
    )
    assert asked.ending.payload["tool_call"]["arguments"]["choices"] == ["Short", "Long"]
    assert report.text == (
        "- Trio runs tasks in nurseries.\n- SSE streams events over HTTP.\n"
        "- SQLite can keep a write-ahead log.\n\nUploaded files read: 1.\n\n"
        "You added: mention nginx"
    )
    assert report.state == {"todos": dict.fromkeys(LIBRARY, True)}
    assert report.seconds < 4  # three searches of 2 seconds each run in parallel
    urls = [source["url"] for message in report.messages for source in message.sources]
    assert sorted(urls) == sorted(url for url, _ in LIBRARY.values())
    todos = {part["id"]: part["value"] for message in report.messages for part in message.data}
    assert todos == {topic: {"topic": topic, "done": True} for topic in LIBRARY}


def test_next_message_starts_a_new_report():
    *_, report = run_agent(agent, "one", Answer("Short"), "two", Answer("Long"))
    assert report.text == "\n".join(f"- {summary}" for _, summary in LIBRARY.values())
