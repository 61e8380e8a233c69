"""The browser SDK under Node: its unit tests, the public SSE cases, and its package."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import msgspec
import pytest

from support.requirements import ROOT, find_executable, get_fixture_path, skip_or_fail
from trioflux import Message, ToolCall
from trioflux.core.history import build_frames

TEST_DIRECTORY = Path(__file__).parent
SDK_DIRECTORY = ROOT / "src" / "trioflux" / "web" / "static" / "sdk"


def run_program(name, *arguments, cwd=TEST_DIRECTORY):
    result = subprocess.run(
        [find_executable(name), *arguments], cwd=cwd, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("file", sorted(path.name for path in TEST_DIRECTORY.glob("*.test.js")))
def test_javascript_unit_tests_pass(file):
    assert re.search(
        r"^# pass [1-9]", run_program("node", "--test-reporter=tap", file), re.MULTILINE
    )


def test_the_parser_passes_the_public_cases_at_every_split():
    assert int(run_program("node", "vectors.js", get_fixture_path("sse-vectors.json"))) >= 40


def test_message_frames_matches_build_frames():
    calls = (ToolCall("a", "look", {"n": 1}), ToolCall("b", "look"))
    tool_fields = {"tool_call_id": "a", "name": "look", "event_id": "9"}
    messages = [
        Message("user", "hi"),
        Message("user", "steer", "m", event_id="3", attachment_ids=("f",)),
        Message("assistant", ""),
        Message("assistant", "a", data=({"name": "n", "id": None},), sources=({"url": "u"},)),
        Message("assistant", "😀", reasoning="hm", tool_calls=calls, event_id="8"),
        Message("assistant", "", tool_calls=calls),
        Message("tool", "initial history", tool_call_id="a", status="ok"),
        *[
            Message("tool", content, status="ok", is_json=is_json, **tool_fields)
            for content in ('{"n":[1,"😀"]}', "null", "0")
            for is_json in (False, True)
        ],
        *[
            Message("tool", "failed", is_error=True, status=status, **tool_fields)
            for status in ("error", "rejected", "not_run", "unknown")
        ],
    ]
    script = """const { messageFrames } = await import(process.argv[1]);
        console.log(JSON.stringify(JSON.parse(process.argv[2]).flatMap(messageFrames)));"""
    encoded = msgspec.json.encode([message.to_json() for message in messages])
    output = run_program(
        "node", "--input-type=module", "-e", script, (SDK_DIRECTORY / "client.js").as_uri(), encoded
    )
    expected = msgspec.to_builtins(build_frames(messages))
    assert json.loads(output) == [frame | {"fromHistory": True} for frame in expected]


def test_npm_package_declares_types_for_every_export(tmp_path):
    compiler = TEST_DIRECTORY / "node_modules" / "typescript" / "bin" / "tsc"
    if not compiler.exists():
        skip_or_fail("needs TypeScript: npm install --prefix tests/web/static/sdk")
    (tmp_path / "package.json").write_text('{"type": "module"}')
    run_program(
        "npm", "install", "--offline", "--no-audit", "--install-links", SDK_DIRECTORY, cwd=tmp_path
    )

    script = "console.log(...Object.keys(await import('trioflux-client')))"
    exported = run_program("node", "--input-type=module", "-e", script, cwd=tmp_path).split()
    declared = re.findall(
        r"export (?:function|class) (\w+)", (SDK_DIRECTORY / "client.d.ts").read_text()
    )
    assert set(exported) == set(declared)

    shutil.copy(TEST_DIRECTORY / "usage.ts", tmp_path)
    flags = ["--strict", "--noEmit", "--module", "nodenext", "--target", "es2022"]
    run_program("node", compiler, *flags, "usage.ts", cwd=tmp_path)
