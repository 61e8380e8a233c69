"""The files in docs/deploy, run as far as they can be without a Docker engine."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx

from support.http_client import parse_frames
from support.nginx import CONFIGURATION, run_nginx
from support.observation import get_terminal_reason
from support.postgres_server import PostgresServer
from support.redis_server import find_free_port
from support.requirements import ROOT, find_executable
from support.server import ServerProcess
from trioflux import Limits

DEPLOY_DIRECTORY = ROOT / "docs" / "deploy"
SECRET = "s" * 32


def read_instructions(name):
    return re.findall(rf"^{name} (.*)", (DEPLOY_DIRECTORY / "Dockerfile").read_text(), re.M)


class Container(ServerProcess):
    """The image's variables and commands, on loopback and with `data_directory` as its volume."""

    def __init__(self, data_directory, **variables):
        (line,) = read_instructions("ENV")
        image_variables = dict(
            pair.split("=") for pair in line.replace("/data", str(data_directory)).split()
        )
        search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        local_overrides = {
            "TRIOFLUX_HOST": "127.0.0.1",
            "TRIOFLUX_PORT": str(find_free_port()),
            "PATH": search_path,
        }
        super().__init__(env=image_variables | variables | local_overrides)

    def build_command_line(self):
        return json.loads(*read_instructions("ENTRYPOINT"))

    def is_healthy(self):
        command = json.loads(read_instructions("HEALTHCHECK")[0].partition(" CMD ")[2])
        return subprocess.run(command, env=self.env, capture_output=True).returncode == 0


def run_compose_config(**variables):
    command = [
        find_executable("docker-compose"),
        "-f",
        DEPLOY_DIRECTORY / "compose.yaml",
        "config",
        "--format=json",
    ]
    return subprocess.run(
        command, env=ServerProcess(env=variables).env, capture_output=True, text=True
    )


def test_the_images_commands_serve_report_health_and_exit_cleanly(tmp_path):
    assert read_instructions("USER") == ["10001"] and read_instructions("VOLUME") == ["/data"]
    for line in read_instructions("COPY"):
        assert all((ROOT / source).exists() for source in line.split()[:-1])
    with Container(tmp_path) as container:
        assert container.is_healthy() and (tmp_path / "trioflux.db").exists()
        assert "only this machine (loopback) may connect" in container.log
        container.process.terminate()
        assert container.process.wait(30) == 0
        assert not container.is_healthy()


def test_compose_refuses_to_run_without_a_secret():
    result = run_compose_config()
    assert result.returncode and "openssl rand" in result.stderr


def test_the_compose_files_services_work_together(tmp_path):
    result = run_compose_config(TRIOFLUX_JWT_SECRET=SECRET)
    assert result.returncode == 0, result.stderr
    services = json.loads(result.stdout)["services"]
    ports = [
        (name, port["host_ip"]) for name in services for port in services[name].get("ports", ())
    ]
    assert ports == [("nginx", "127.0.0.1")]
    assert Path(services["nginx"]["volumes"][0]["source"]) == CONFIGURATION
    first, second = (
        services[name] for name in re.findall(r"server (\w+):8000", CONFIGURATION.read_text())
    )
    assert first == second
    assert (
        Path(first["build"]["context"], first["build"]["dockerfile"])
        == DEPLOY_DIRECTORY / "Dockerfile"
    )
    assert int(first["stop_grace_period"].removesuffix("s")) > Limits().drain_seconds

    user = services["postgres"]["environment"]["POSTGRES_USER"]
    assert first["environment"]["TRIOFLUX_STORE"] == f"postgresql://{user}@postgres/{user}"

    with PostgresServer() as postgres:
        variables = {name: value for name, value in first["environment"].items() if value}
        variables["TRIOFLUX_STORE"] = postgres.url
        with (
            Container(tmp_path, **variables) as first_node,
            Container(tmp_path, **variables) as second_node,
            run_nginx(first_node.url, second_node.url) as url,
            httpx.Client(base_url=url, trust_env=False, timeout=30) as client,
        ):
            assert client.post("/sessions").status_code == 401
            token = subprocess.check_output(
                ["trioflux", "token", "ann"], env=first_node.env, text=True
            )
            client.headers["Authorization"] = f"Bearer {token.strip()}"
            path = f"/sessions/{client.post('/sessions').json()['id']}/stream"
            frames = parse_frames(client.post(path, json={"content": "hello"}).content)
            assert (
                get_terminal_reason(frames) == "complete"
                and parse_frames(client.get(path).content) == frames
            )
            assert first_node.is_healthy()
            postgres.kill()
            assert not first_node.is_healthy()
