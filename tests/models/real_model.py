"""A real model: llama.cpp and SmolLM2 behind `trioflux serve`. It runs only when named:

    tests/run tests/models/real_model.py -s

The first run puts about 600 MB in .cache/real-model, or in the directory REAL_MODEL_DIR.
"""

import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from support.requirements import ROOT
from support.server import ServerProcess
from trioflux.core.sse import Parser

MODEL_DIRECTORY = Path(os.environ.get("REAL_MODEL_DIR") or ROOT / ".cache" / "real-model")
QUESTION = "What is the capital of France?"
LONG_ANSWER = "Write a long story about a lighthouse keeper."

pytestmark = pytest.mark.timeout(1800)


def install_llama_server():
    installed = MODEL_DIRECTORY / "llama" / "bin"
    if found := shutil.which("llama-server") or shutil.which("llama-server", path=installed):
        return found
    installer = shutil.which("micromamba") or shutil.which("conda")
    if not installer:
        pytest.fail("needs llama-server (brew install llama.cpp), or micromamba to install it")
    flags = ["-y", "-q", "-p", installed.parent, "-c", "conda-forge"]
    subprocess.run([installer, "create", *flags, "llama.cpp=*=cpu*"], check=True)
    return installed / "llama-server"


def prepare_weights():
    if not (path := MODEL_DIRECTORY / "smollm2.gguf").exists():
        python = MODEL_DIRECTORY / "convert" / "bin" / "python"
        packages = ["huggingface_hub<2", "safetensors", "gguf", "numpy"]
        subprocess.run([sys.executable, "-m", "venv", MODEL_DIRECTORY / "convert"], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        subprocess.run([python, Path(__file__).with_name("make_gguf.py"), path], check=True)
    return path


@pytest.fixture(scope="module")
def llama():
    MODEL_DIRECTORY.mkdir(parents=True, exist_ok=True)
    command = [install_llama_server(), "-m", prepare_weights(), "--alias", "smollm2", "--jinja"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command += ["--host", "127.0.0.1", "--port", str(port), "-c", "1024", "-np", "1", "-t", "1"]
    with (
        (MODEL_DIRECTORY / "llama.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client,
    ):
        try:
            while not is_healthy(client):
                assert process.poll() is None, f"llama-server failed: see {log.name}"
                time.sleep(0.1)
            yield client
        finally:
            process.kill()


def is_healthy(llama):
    with suppress(httpx.TransportError):
        return llama.get("/health").is_success


def is_busy(llama):
    return any(slot["is_processing"] for slot in llama.get("/slots").json())


@contextmanager
def open_server_client(llama, *fields):
    model = ["--model", "smollm2", "--base-url", llama.base_url.join("/v1")]
    model += [part for field in ("temperature=0", *fields) for part in ("--model-field", field)]
    with ServerProcess(*model) as server, httpx.Client(base_url=server.url, timeout=120) as http:
        yield http


@pytest.fixture(scope="module")
def http(llama):
    with open_server_client(llama, "max_tokens=40") as client:
        yield client


def create_session(http):
    return "/sessions/" + http.post("/sessions").json()["id"]


def parse_frames(response):
    parser = Parser()
    return (json.loads(event.data) for data in response.iter_raw() for event in parser.feed(data))


@contextmanager
def open_turn_stream(http, session, content):
    with http.stream("POST", f"{session}/stream", json={"content": content}) as response:
        yield parse_frames(response)


def send_message(http, session, content):
    with open_turn_stream(http, session, content) as frames:
        return list(frames)


def get_text(frames):
    return "".join(frame["payload"] for frame in frames if frame["type"] == "content")


def test_follow_up_uses_history(http):
    session = create_session(http)
    first = send_message(http, session, QUESTION)
    second = send_message(http, session, "Which river flows through that city?")
    print(f"\n{get_text(first)!r}\n{get_text(second)!r}")
    assert ("Paris" in get_text(first), len(first) > 5) == (True, True)
    assert "Paris" in get_text(second) or "Seine" in get_text(second)
    assert second[-1]["payload"]["usage"]["complete"]


def test_disconnect_and_resume(http, llama):
    session = create_session(http)
    with open_turn_stream(http, session, LONG_ANSWER) as frames:
        received = [next(frames) for _ in range(3)]
    assert is_busy(llama), "tokens should arrive while the model is still writing"
    with http.stream("GET", f"{session}/stream", headers={"Last-Event-ID": "3"}) as response:
        received += parse_frames(response)
    assert [int(frame["event_id"]) for frame in received] == list(range(1, len(received) + 1))
    assert get_text(received) == http.get(f"{session}/messages").json()["messages"][-1]["content"]
    assert received[-1]["payload"]["reason"] == "length"


def test_stop_frees_model_slot(llama):
    with open_server_client(llama, "ignore_eos=true", "max_tokens=900") as http:
        session = create_session(http)
        with open_turn_stream(http, session, LONG_ANSWER) as frames:
            next(frames)
            assert is_busy(llama)
            started_at = time.perf_counter()
            assert http.post(f"{session}/stop").json() == {"stopped": True}
            assert list(frames)[-1]["payload"]["reason"] == "stopped"
        while is_busy(llama):
            pass
        print(
            f"\nthe slot was free {(time.perf_counter() - started_at) * 1000:.0f} ms after the stop"
        )
    [slot] = llama.get("/slots").json()
    assert slot["next_token"][0]["n_decoded"] < 100


def test_long_conversation_is_truncated(http):
    session = create_session(http)
    assert send_message(http, session, "word " * 3000)[-1]["payload"]["code"] == "upstream_error"
    endings = [
        send_message(http, session, "word " * 400 + QUESTION)[-1]["payload"] for _ in range(3)
    ]
    assert [ending.get("dropped_turns", 0) for ending in endings] == [0, 0, 1]


def test_time_to_first_token(http, llama):
    """Prints medians of alternating requests. The timings are not judged."""

    def measure_first_token_ms(client, path, body, marker):
        started_at, seconds = time.perf_counter(), None
        with client.stream("POST", path, json=body) as response:
            for data in response.iter_raw():
                if seconds is None and marker in data:
                    seconds = time.perf_counter() - started_at
        assert seconds
        return seconds * 1000

    messages = [{"role": "user", "content": QUESTION}]
    body = {"model": "smollm2", "stream": True, "temperature": 0, "messages": messages}
    direct_times, relayed = [], []
    for _ in range(21):
        direct_times.append(
            measure_first_token_ms(llama, "/v1/chat/completions", body, b'"content":"')
        )
        path = f"{create_session(http)}/stream"
        relayed.append(
            measure_first_token_ms(http, path, {"content": QUESTION}, b'"type":"content"')
        )
    for name, times in [("the model's own", direct_times), ("through trioflux", relayed)]:
        low, median, high = statistics.quantiles(times)
        print(f"\nfirst token, {name}: {median:.1f} ms (quartiles {low:.1f} to {high:.1f})", end="")
