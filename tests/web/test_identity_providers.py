import time
from contextlib import asynccontextmanager

import jwt
import pytest
import trustme
from cryptography.hazmat.primitives.asymmetric import ec
from quart import redirect
from quart_trio import QuartTrio

from support.agents import echo_agent
from support.http_client import open_http_client
from support.server import open_test_server, serve_app
from trioflux.web import create_blueprint

ISSUER = "https://issuer.example"
KEYS = [ec.generate_private_key(ec.SECP256R1()) for _ in range(2)]


def build_jwk(index, **fields):
    return jwt.algorithms.ECAlgorithm.to_jwk(KEYS[index].public_key(), True) | fields


def build_provider(jwks, location="/keys"):
    provider = QuartTrio(__name__)

    @provider.get("/keys")
    async def get_key_set():
        return {"keys": jwks}

    @provider.get("/moved")
    async def redirect_to_key_set():
        return redirect(location)

    return provider


@asynccontextmanager
async def open_protected_server(jwks, path="/keys", **options):
    async with (
        serve_app(build_provider(jwks)) as provider,
        open_test_server(
            echo_agent, jwks_url=provider.url + path, jwt_issuer=ISSUER, **options
        ) as server,
    ):
        yield server


async def get_status(server, key_index=0, key_id=None, **claims):
    claims = {"sub": "ann", "iss": ISSUER, "exp": time.time() + 600, **claims}
    key = jwt.Key.load(KEYS[key_index], "ES256")
    token = jwt.encode(claims, key, "ES256", key_id and {"kid": key_id})
    async with open_http_client(server, headers={"Authorization": f"Bearer {token}"}) as client:
        return (await client.get("/sessions")).status_code


async def test_a_token_has_an_audience_exactly_if_one_is_configured():
    async with open_protected_server([build_jwk(0)]) as server:
        assert await get_status(server) == 200
        assert await get_status(server, aud="another service") == 401
        assert await get_status(server, iss="https://other.example") == 401
    async with open_protected_server([build_jwk(0)], jwt_audience="api") as server:
        assert await get_status(server) == 401
        assert await get_status(server, aud="api") == 200


@pytest.mark.parametrize(
    ("jwks", "key_id", "expected_status"),
    [
        ([build_jwk(0, kid="a")], None, 200),
        ([build_jwk(0)], "a", 200),
        ([build_jwk(0, kid="a"), build_jwk(1, kid="b", use="enc")], None, 200),
        ([build_jwk(0, kid="a"), build_jwk(1, kid="b")], None, 401),
        ([build_jwk(0, kid="a")], "b", 401),
        ([build_jwk(1, kid="a")], None, 401),
    ],
)
async def test_a_key_id_is_optional_with_one_signing_key(jwks, key_id, expected_status):
    async with open_protected_server(jwks) as server:
        assert await get_status(server, key_id=key_id) == expected_status


async def test_a_rotated_key_without_an_id_is_fetched(mock_clock):
    async with open_protected_server(jwks := [build_jwk(0)]) as server:
        assert await get_status(server, 0) == 200
        jwks[0] = build_jwk(1)
        mock_clock.jump(6)
        assert [await get_status(server, 1), await get_status(server, 0)] == [200, 401]


async def test_a_jwks_redirect_is_followed():
    async with open_protected_server([build_jwk(0)], "/moved") as server:
        assert await get_status(server) == 200


async def test_a_jwks_redirect_from_https_to_http_is_refused(tmp_path, monkeypatch, caplog):
    authority, certfile = trustme.CA(), str(tmp_path / "server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certfile)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    async with (
        serve_app(build_provider([build_jwk(0)])) as plain,
        serve_app(
            build_provider([], f"{plain.url}/keys"), certfile=certfile, keyfile=certfile
        ) as secure,
        open_test_server(echo_agent, jwks_url=f"{secure.url}/moved", jwt_issuer=ISSUER) as server,
    ):
        assert await get_status(server) == 503
    assert "redirects from HTTPS" in caplog.text


@pytest.mark.parametrize("prefix", ["", "/agent"])
async def test_the_mcp_challenge_links_to_the_resource_metadata(prefix):
    app = QuartTrio(__name__)
    async with serve_app(build_provider([build_jwk(0)])) as provider:
        options = {"store": "memory", "jwks_url": f"{provider.url}/keys", "jwt_issuer": ISSUER}
        app.register_blueprint(create_blueprint(echo_agent, **options), url_prefix=prefix)
        async with serve_app(app) as server, open_http_client(server) as client:
            url = f"{server.url}{prefix}/.well-known/oauth-protected-resource/mcp"
            challenge = (await client.post(f"{prefix}/mcp", json={})).headers["www-authenticate"]
            assert challenge == f'Bearer resource_metadata="{url}"'
            assert (await client.get(url)).json() == {
                "resource": f"{server.url}{prefix}/mcp",
                "authorization_servers": [ISSUER],
                "bearer_methods_supported": ["header"],
            }
            proxied = await client.get(url, headers={"X-Forwarded-Proto": "https"})
            assert proxied.json()["resource"].startswith("https://127.0.0.1")
            other_route = await client.get(f"{prefix}/sessions/mcp")
            assert other_route.headers["www-authenticate"] == "Bearer"
