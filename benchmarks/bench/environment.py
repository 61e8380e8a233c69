"""The state shared by all cells of a run: the cores, the mock model and the scale."""

import math
import os
import resource
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import attrs
import trustme

from bench.model import HOST, MockModel


@attrs.frozen
class Scale:
    name: str
    tokens: int
    """The number of tokens per rate-limited stream."""
    ramp_seconds: float
    """The interval over which stream starts are spread."""
    stop_count: int
    size_divisor: int = 1

    def scale_size(self, size: int) -> int:
        return math.ceil(size / self.size_divisor)


FULL = Scale("full", tokens=200, ramp_seconds=2, stop_count=100)
QUICK = Scale("quick", tokens=100, ramp_seconds=1, stop_count=50)
SMOKE = Scale("smoke", tokens=3, ramp_seconds=0.02, stop_count=2, size_divisor=100)


@attrs.frozen
class Environment:
    scale: Scale
    directory: Path
    server_core: int
    model: MockModel
    model_port: int
    tls_model_port: int
    agent: str | None
    """The --agent option, as MODULE:AGENT. It replaces the built-in agent."""
    prompt_prefix: str
    """The --prompt option, which is prepended to each message."""

    @property
    def certificate(self) -> Path:
        return self.directory / "server.pem"

    @property
    def authority(self) -> Path:
        return self.directory / "authority.pem"


@contextmanager
def open_environment(scale: Scale, agent: str | None, prompt_prefix: str) -> Iterator[Environment]:
    """Start the mock model. Pins this process to its first core; servers use the last core."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:1])
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    authority = trustme.CA()
    certificate = authority.issue_cert(HOST)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate.configure_cert(tls)
    model = MockModel()
    model.advance_timer_wheel()
    with (
        model.open_listener() as port,
        model.open_listener(tls) as tls_port,
        tempfile.TemporaryDirectory(prefix="trioflux-bench-") as directory,
    ):
        environment = Environment(
            scale, Path(directory), cores[-1], model, port, tls_port, agent, prompt_prefix
        )
        certificate.private_key_and_cert_chain_pem.write_to_path(environment.certificate)
        authority.cert_pem.write_to_path(environment.authority)
        yield environment
