import ast
import json
import os
import re
import runpy
import subprocess
import sys

import attrs
import pytest

from support.docs import OVERRIDES_VARIABLE, parse_code_blocks, read_code_blocks
from support.http_client import parse_frames
from support.observation import get_event_ids, get_terminal_reason
from support.requirements import ROOT, find_executable
from support.server import ServerProcess
from trioflux import Limits
from trioflux.cli.serve import serve

PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
UNMARKED_EXAMPLES = {
    f"{page}:{index}": code
    for page in PAGES
    for index, (test, language, code) in enumerate(parse_code_blocks(page))
    if language == "python" and not test
}
MARKED_EXAMPLES = {
    f"{page}:{index}": (test, language)
    for page in PAGES
    for index, (test, language, _) in enumerate(parse_code_blocks(page))
    if test and language != "jsx"
}
# Code that creates the file PATH and then fails.
FAILING_CODE = {
    "python": "open(PATH, 'w').close(); raise RuntimeError\n",
    "sh": "touch PATH; exit 1\n",
    "js": "(await import('node:fs')).writeFileSync(PATH, ''); throw new Error();\n",
}


@pytest.mark.parametrize("name", UNMARKED_EXAMPLES)
def test_unmarked_python_example_runs(name, tmp_path):
    (tmp_path / "example.py").write_text(UNMARKED_EXAMPLES[name])
    command = [sys.executable, "-W", "error", "example.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr


def select_example_tests(test):
    """Return the ids of the tests in the file `test` that read code blocks, or else `[test]`."""
    if "::" in test:
        return [test]
    return [
        f"{test}::{node.name}"
        for node in ast.parse((ROOT / test).read_text()).body
        if getattr(node, "name", "").startswith("test_") and "code_blocks(" in ast.unparse(node)
    ] or [test]


@pytest.mark.slow
@pytest.mark.parametrize("test", sorted({test for test, _ in MARKED_EXAMPLES.values()}))
def test_marked_examples_are_run_by_the_named_test(test, tmp_path):
    """Prepend failing code to the examples: the named test must execute it, and fail."""
    pending = {name: language for name, (t, language) in MARKED_EXAMPLES.items() if t == test}
    paths = {name: tmp_path / str(index) for index, name in enumerate(pending)}
    while pending:  # a test that loops over examples reaches one more per run
        overrides = {
            name: FAILING_CODE[language].replace("PATH", json.dumps(str(paths[name])))
            for name, language in pending.items()
        }
        result = subprocess.run(
            [
                sys.executable,
                "-m",
                "pytest",
                "-q",
                "--tb=line",
                "-p",
                "no:cacheprovider",
                *select_example_tests(test),
            ],
            cwd=ROOT,
            env=os.environ | {OVERRIDES_VARIABLE: json.dumps(overrides)},
            capture_output=True,
            text=True,
        )
        has_failed = result.returncode == pytest.ExitCode.TESTS_FAILED
        executed = [name for name in pending if paths[name].exists()]
        if not (has_failed and executed) and (
            skip := re.search("^SKIPPED .*", result.stdout, re.M)
        ):
            pytest.skip(skip[0])
        assert has_failed and executed, f"{test} does not run {list(pending)}:\n{result.stdout}"
        pending = {name: language for name, language in pending.items() if name not in executed}


def test_jsx_examples_are_read_by_the_named_test():
    """Failing JSX would only show as a browser's timeout, which is too slow to provoke."""
    for page in PAGES:
        for test, language, _ in parse_code_blocks(page):
            if language == "jsx":
                assert f'code_blocks("{page}", "jsx")' in (ROOT / test).read_text()


def test_api_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs/generate_reference.py"))
    is_current = (ROOT / "docs/reference.md").read_text() == generator["render_reference"]()
    assert is_current, "run `python docs/generate_reference.py`"


def test_curl_example_resumes_without_losing_frames():
    find_executable("curl")
    with ServerProcess() as server:
        script = read_code_blocks("docs/http-api.md", "sh")[0].replace(
            "http://127.0.0.1:8000", server.url
        )
        output = subprocess.check_output(["sh", "-c", script], timeout=60)
    frames = parse_frames(output)
    assert (
        get_event_ids(frames) == list(range(1, len(frames) + 1))
        and get_terminal_reason(frames) == "complete"
    )
    assert b'{"stopped":false}{"messages":' in output


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", (ROOT / page).read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_all_options_and_limit_defaults_are_documented():
    manual = "".join((ROOT / page).read_text() for page in PAGES)
    for option in serve.params:
        if option.opts[0].startswith("--"):
            assert option.opts[0] in manual or f"TRIOFLUX_{option.name.upper()}" in manual
    for field in attrs.fields(Limits):
        row = re.search(rf"`--{field.name.replace('_', '-')}` \| (\d+) (\w*)", manual)
        assert int(row[1]) * 1024 ** ["", "KiB", "MiB", "GiB"].index(row[2]) == field.default
