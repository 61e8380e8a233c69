"""Real nginx on loopback, with the configuration from docs/deploy.

with run_nginx(node_a.url, node_b.url, directives="proxy_read_timeout 1s;") as url: ...
"""

import contextlib
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

from support.requirements import ROOT, find_executable

CONFIGURATION = ROOT / "docs" / "deploy" / "nginx.conf"
_TEMP_PATH_KINDS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


def _build_configuration(node_urls, port, directory, directives, proxy_directives):
    def substitute(pattern, replacement):
        nonlocal text
        text, count = re.subn(pattern, replacement, text, count=1)
        assert count, f"{CONFIGURATION} no longer has {pattern}"

    def format_servers(match):
        return "".join(f"server {urlsplit(url).netloc}{match[1]};\n" for url in node_urls)

    text = CONFIGURATION.read_text()
    paths = "".join(f"{kind}_temp_path {directory / kind};" for kind in _TEMP_PATH_KINDS)
    substitute(r"(?:\s*server node\d+:\d+([^;]*);)+", format_servers)
    substitute(r"listen \d+;", f"listen 127.0.0.1:{port}; {directives}")
    substitute(r"worker_processes auto;", f"daemon off; pid {directory / 'pid'};")
    substitute(r"http \{", f"http {{ access_log off; {paths}")
    if proxy_directives is not None:
        substitute(r"(proxy_pass [^;]*;)[^}]*", lambda match: match[1] + proxy_directives)
    return text


@contextlib.contextmanager
def run_nginx(*node_urls, directives="", proxy_directives=None):
    """Yield the URL of an nginx in front of the nodes. `directives` go in its server block.

    `proxy_directives`, if given, replace all that follows `proxy_pass` in the location block.
    """
    command = find_executable("nginx")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        directory.chmod(0o755)  # started by root, its workers run as nobody
        config_path, log_path = directory / "nginx.conf", directory / "error.log"
        config_path.write_text(
            _build_configuration(node_urls, port, directory, directives, proxy_directives)
        )
        with subprocess.Popen(
            [command, "-p", directory, "-c", config_path, "-e", log_path]
        ) as process:
            try:
                while not _is_listening(port):
                    assert process.poll() is None, log_path.read_text()
                    time.sleep(0.02)
                yield f"http://127.0.0.1:{port}"
            finally:
                process.terminate()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
