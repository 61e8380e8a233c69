"""Runs the examples in the protocols' docs against the demo agent."""

import sys

import pytest
import trio

from support.docs import read_marked_code_blocks
from support.server import open_test_server
from trioflux.agents.demo import agent


def read_examples(page, language, server):
    return [
        code.replace("http://127.0.0.1:8000", server.url)
        for code, test_path in read_marked_code_blocks(page, language)
        if test_path == "tests/web/protocols/test_docs.py"
    ]


@pytest.mark.parametrize(("index", "expected_output"), [(0, "The tool answered"), (1, "cancelled")])
async def test_ag_ui_example_runs(run_node, index, expected_output):
    async with open_test_server(agent) as server:
        code = read_examples("docs/ag-ui.md", "js", server)[index]
        assert expected_output in await run_node("--input-type=module", stdin=code.encode())


async def test_openai_example_runs():
    async with open_test_server(agent) as server:
        [code] = read_examples("docs/openai-api.md", "python", server)
        result = await trio.run_process([sys.executable, "-c", code], capture_stdout=True)
    assert b"demo" in result.stdout
