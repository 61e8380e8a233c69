"""Runs each protocol's official JavaScript client against a real server."""

import re

import pytest


@pytest.mark.parametrize(
    ("suite", "package"),
    [("ai-sdk", "ai6"), ("ai-sdk", "ai7"), ("ag-ui", ""), ("openai", "")],
)
async def test_javascript_suite_passes(open_scripted_service, run_node, tmp_path, suite, package):
    async with (
        open_scripted_service(store=tmp_path / "store.db") as service,
        open_scripted_service(replay_seconds=0, detach_seconds=0.2) as expiring_service,
    ):
        report = await run_node(
            "--test-reporter=tap",
            f"{suite}.test.js",
            SERVER=service.url,
            EXPIRING_SERVER=expiring_service.url,
            AI_PACKAGE=package,
        )
    assert re.search(r"^# pass [1-9]", report, re.M), report
