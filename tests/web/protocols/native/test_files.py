"""The `/files` routes."""

import hashlib
import random

import pytest
from quart import request
from quart_trio import QuartTrio

from support.agents import echo_agent
from support.http_client import open_http_client, open_socket, parse_error, parse_frames
from support.observation import wait_until
from support.server import open_test_server, serve_app
from trioflux.core.limits import MIB
from trioflux.web import create_blueprint


async def digest_agent(turn):
    for file_id in turn.attachment_ids:
        file = await turn.read_file(file_id)
        await turn.emit(f"{file.name} {file.media_type} {hashlib.sha256(file).hexdigest()}")


async def generate_chunks(data):
    for offset in range(0, len(data), 100_000):
        yield data[offset : offset + 100_000]


@pytest.mark.parametrize("http2, is_chunked", [(False, False), (False, True), (True, False)])
async def test_a_file_over_max_body_bytes_reaches_the_agent_and_downloads(http2, is_chunked):
    data = random.Random(1).randbytes(2 * MIB if http2 else 26 * MIB)
    async with (
        open_test_server(digest_agent, max_body_bytes=MIB) as server,
        open_http_client(server, http2=http2) as client,
    ):
        response = await client.post(
            "/files/?name=報告.pdf",
            content=generate_chunks(data) if is_chunked else data,
            headers={"Content-Type": "Application/PDF; x=y"},
        )
        file_id = response.json()["id"]
        assert (response.status_code, response.json()) == (
            201,
            {"id": file_id, "name": "報告.pdf", "media_type": "application/pdf", "size": len(data)},
        )
        body = {"content": "", "attachment_ids": [file_id]}
        frames = parse_frames((await client.post("/sessions/stream", json=body)).content)
        assert frames[0].payload == f"報告.pdf application/pdf {hashlib.sha256(data).hexdigest()}"
        assert (await client.get(f"/files/{file_id}")).content == data
        assert (await client.head(f"/files/{file_id}")).headers["content-length"] == str(len(data))
        assert (await client.delete(f"/files/{file_id}")).status_code == 204
        assert parse_error(await client.get(f"/files/{file_id}")) == (404, "not_found")


@pytest.mark.parametrize(
    "name, sent_type, served_type",
    [
        ('a"\r\nX: y.html', "text/html", "text/html"),
        ("a.js", "text/javascript", "text/plain"),
        ("a.png", "application/x-www-form-urlencoded", "image/png"),
        ("a.txt.gz", "", "application/octet-stream"),
    ],
)
async def test_a_download_is_a_sandboxed_attachment(name, sent_type, served_type):
    async with open_test_server(echo_agent) as server, open_http_client(server) as client:
        upload = await client.post(
            "/files", params={"name": name}, content=b"x", headers={"Content-Type": sent_type}
        )
        headers = (await client.get(f"/files/{upload.json()['id']}")).headers
    assert headers["content-type"] == served_type and "x" not in headers
    assert headers["content-disposition"].startswith("attachment; filename*=UTF-8''a")
    assert headers["content-security-policy"] == "sandbox; default-src 'none'"
    assert headers["x-content-type-options"] == "nosniff"


async def test_only_the_owner_can_read_attach_or_delete_a_file():
    async with (
        open_test_server(echo_agent, authenticate=lambda r: r.headers.get("User")) as server,
        open_http_client(server, headers={"User": "ann"}) as owner,
        open_http_client(server, headers={"User": "bob"}) as other,
        open_http_client(server) as anonymous,
    ):
        file_id = (await owner.post("/files", content=b"x")).json()["id"]
        body = {"content": "a", "attachment_ids": [file_id]}
        assert (await other.get(f"/files/{file_id}")).status_code == 404
        assert (await other.delete(f"/files/{file_id}")).status_code == 404
        assert (await other.post("/sessions/stream", json=body)).status_code == 404
        assert (await anonymous.post("/files", content=bytes(4 * MIB))).status_code == 401
        assert (await owner.get(f"/files/{file_id}")).content == b"x"


async def test_bad_uploads_are_refused_with_their_cause():
    async with (
        open_test_server(echo_agent, max_file_bytes=MIB) as server,
        open_http_client(server) as client,
    ):
        for options, status, cause in [
            ({"content": bytes(MIB + 1)}, 413, "max_file_bytes"),
            ({"content": generate_chunks(bytes(4 * MIB))}, 413, "max_file_bytes"),
            ({"files": {"file": b"x"}}, 400, "multipart/form-data"),
            ({"headers": {"Content-Encoding": "gzip"}}, 400, "Content-Encoding"),
            ({"headers": {"Content-Type": "pdf"}}, 400, "media_type"),
            ({"params": {"name": "x" * 256}}, 400, "name"),
        ]:
            response = await client.post("/files", **options)
            assert response.status_code == status and cause in response.text
        assert (await client.post("/files", content=bytes(MIB))).status_code == 201
        assert (await client.post("/files")).json()["size"] == 0


async def test_an_upload_is_stored_as_it_arrives_and_deleted_after_a_disconnect(monkeypatch):
    async with open_test_server(echo_agent) as server:
        store, records, deleted_ids = server.runtime.store, [], []
        write_file, delete_file = store.write_file, store.delete_file

        async def record_write(record, *args):
            await write_file(record, *args)
            records.append(record)

        async def record_delete(file_id):
            await delete_file(file_id)
            deleted_ids.append(file_id)

        monkeypatch.setattr(store, "write_file", record_write)
        monkeypatch.setattr(store, "delete_file", record_delete)
        async with await open_socket(server) as stream:
            head = f"POST /files HTTP/1.1\r\nHost: localhost\r\nContent-Length: {9 * MIB}\r\n\r\n"
            await stream.send_all(head.encode() + bytes(5 * MIB))
            await wait_until(lambda: records)
        await wait_until(lambda: deleted_ids)
        assert not records[-1].is_complete and await store.get_file(records[0].id) is None


async def test_a_host_app_keeps_its_own_body_limit_and_files_route():
    app = QuartTrio("host")
    app.config["MAX_CONTENT_LENGTH"] = 1000
    app.register_blueprint(create_blueprint(echo_agent, store="memory"), url_prefix="/agent")

    @app.post("/files")
    async def echo_body():
        return await request.get_data()

    async with serve_app(app) as server, open_http_client(server) as client:
        assert (await client.post("/agent/files", content=bytes(3 * MIB))).json()["size"] == 3 * MIB
        assert (await client.post("/files", content=b"own")).content == b"own"
        assert (await client.post("/files", content=bytes(1001))).status_code == 413
        paths = (await client.get("/agent/openapi.json")).json()["paths"]
        assert {"/agent/files", "/agent/chat"} <= paths.keys() and "/files" not in paths
