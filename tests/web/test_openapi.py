"""`/openapi.json`, and Schemathesis against the routes that it describes."""

import subprocess
import sys

import httpx
import pytest

from support.agents import echo_agent
from support.http_client import open_http_client
from support.server import ServerProcess, open_test_server

CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance"
)
# Most requests name an existing session or file, so that they get past the 404.
CONFIG = """
[parameters]
"path.id" = "{session_id}"

[[operations]]
include-path = "/files/{{id}}"
parameters = {{ "path.id" = "{file_id}" }}

[[operations]]
include-method = "DELETE"
parameters = {{ "path.id" = "missing" }}
"""


async def test_the_document_is_public_and_describes_every_native_route():
    async with (
        open_test_server(echo_agent, authenticate=lambda request: None) as server,
        open_http_client(server) as client,
    ):
        response = await client.get("/openapi.json")
        rules = list(server.app.url_map.iter_rules())
    document = response.json()
    assert {(path, method) for path, item in document["paths"].items() for method in item} == {
        (rule.rule.replace("<id>", "{id}"), method.lower())
        for rule in rules
        if rule.rule.split("/")[1] in ("sessions", "files", "me", "chat")
        for method in rule.methods - {"HEAD", "OPTIONS"}
    }
    assert document["security"] == [{"bearer": []}]
    assert "steer" in str(document["components"]["schemas"]["SendBody"]["properties"]["if_busy"])
    assert "provider_state" not in response.text


@pytest.mark.slow
def test_schemathesis_finds_no_failure(tmp_path):
    with ServerProcess("support.agents:echo_agent", "--store", "memory") as server:
        first_turn = httpx.post(f"{server.url}/sessions/stream", json={"content": "a"})
        file_id = httpx.post(f"{server.url}/files", content=b"a").json()["id"]
        (tmp_path / "schemathesis.toml").write_text(
            CONFIG.format(session_id=first_turn.headers["trioflux-session-id"], file_id=file_id)
        )
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        options = ["--seed=1", "--max-examples=10", "--phases=fuzzing", f"--checks={CHECKS}"]
        result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Tested: 18" in result.stdout, result.stdout
