import time

import jwt
import pytest
import trio
from cryptography.hazmat.primitives.asymmetric import ec
from quart_trio import QuartTrio

from support.agents import ControllableAgent, echo_agent
from support.http_client import create_session_path, open_http_client, parse_error
from support.server import open_test_server, serve_app
from trioflux import ConfigError
from trioflux.web import User, create_app

SECRET = "s" * 32
PUBLIC_ROUTES = {"/", "/client.js", "/page/<name>", "/healthz", "/openapi.json"}


def build_auth_headers(user="ann", key=SECRET, algorithm="HS256", headers=None, **claims):
    claims = {"sub": user, "exp": time.time() + 600, **claims}
    claims = {name: value for name, value in claims.items() if value is not None}
    token = jwt.encode(claims, key and jwt.Key.load(key, algorithm), algorithm, headers)
    return {"Authorization": f"Bearer {token}"}


def iterate_routes(app):
    for rule in app.url_map.iter_rules():
        path = "/".join("x" if "<" in part else part for part in rule.rule.split("/"))
        for method in rule.methods - {"HEAD"}:
            yield rule.rule, method, path


async def user_name_agent(turn):
    await turn.emit(str(turn.user))


async def request_user_name(client, headers):
    return await client.post("/chat", json={"message": "?", "stream": False}, headers=headers)


async def test_every_route_but_the_page_and_health_needs_a_token():
    async with (
        open_test_server(echo_agent, jwt_secret=SECRET) as server,
        open_http_client(server) as client,
    ):
        routes = list(iterate_routes(server.app))
        assert {rule for rule, _, _ in routes} > PUBLIC_ROUTES | {"/sessions", "/chat", "/metrics"}
        for rule, method, path in routes:
            token = build_auth_headers()["Authorization"].split()[1]
            response = await client.request(method, path, params={"access_token": token})
            assert (response.status_code == 401) == (rule not in PUBLIC_ROUTES), (method, rule)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": "rebound.example"},
        {"Host": "localhost.example", "Origin": "http://localhost.example"},
    ],
)
async def test_every_route_refuses_a_foreign_origin_or_host(headers):
    async with open_test_server(echo_agent) as server, open_http_client(server) as client:
        for rule, method, path in iterate_routes(server.app):
            response = await client.request(method, path, headers=headers)
            assert parse_error(response) == (403, "forbidden"), (method, rule)


@pytest.mark.parametrize(
    "host", ["LOCALHOST:9", "[::1]:80", "127.0.0.2", "a.localhost", "Ours.example:1"]
)
async def test_loopback_and_allowed_names_are_served(host):
    async with (
        open_test_server(echo_agent, allow_host="ours.example") as server,
        open_http_client(server) as client,
    ):
        response = await client.get("/sessions", headers={"Host": host, "Origin": f"http://{host}"})
        assert response.status_code == 200


@pytest.mark.parametrize(
    ("options", "status"),
    [({}, 403), ({"allow_unauthenticated_network": True}, 200), ({"jwt_secret": SECRET}, 200)],
)
async def test_remote_peers_need_authentication_or_an_explicit_option(options, status):
    app = create_app(echo_agent, store="memory", **options)

    async def call_as_remote_peer(scope, receive, send):
        await app(scope | {"client": ("192.0.2.7", 1)}, receive, send)

    async with serve_app(call_as_remote_peer) as server, open_http_client(server) as client:
        headers = build_auth_headers() | {"X-Forwarded-For": "127.0.0.1"}
        assert (await client.get("/sessions", headers=headers)).status_code == status


async def test_an_allowed_origin_gets_cors_on_streams_and_errors():
    options = {"jwt_secret": SECRET, "allow_origin": ["https://App.example/"]}
    origin = {"Origin": "https://app.example"}
    async with (
        open_test_server(echo_agent, **options) as server,
        open_http_client(server) as client,
    ):
        preflight_headers = origin | {
            "Access-Control-Request-Headers": "authorization,last-event-id"
        }
        preflight = await client.options("/sessions/x/stream", headers=preflight_headers)
        assert preflight.status_code == 204
        assert "last-event-id" in preflight.headers["access-control-allow-headers"]
        refused = await client.get("/sessions", headers=origin)
        stream = await client.post(
            "/chat", json={"message": "a"}, headers=origin | build_auth_headers()
        )
        for response in (preflight, refused, stream):
            assert response.headers["access-control-allow-origin"] == origin["Origin"]
        assert "Trioflux-Turn-Id" in stream.headers["access-control-expose-headers"]
        other = await client.get("/healthz", headers={"Origin": "https://app.example.org"})
        assert other.status_code == 403 and "access-control-allow-origin" not in other.headers


async def test_a_tokens_subject_owns_its_sessions(caplog):
    async with open_test_server(user_name_agent, jwt_secret=SECRET) as server:
        async with open_http_client(server, headers=build_auth_headers("ann")) as ann:
            path = await create_session_path(ann)
            assert '"ann"' in (await ann.post(f"{path}/stream", json={"content": "?"})).text
        async with open_http_client(server, headers=build_auth_headers("bob")) as bob:
            assert (await bob.get("/sessions")).json()["sessions"] == []
            body = {"content": "x", "interrupt_id": "i", "decision": "reject"}
            for rule, method, route_path in iterate_routes(server.app):
                if rule.startswith("/sessions/<") and method != "OPTIONS":
                    response = await bob.request(
                        method, route_path.replace("/sessions/x", path), json=body
                    )
                    assert parse_error(response) == (404, "not_found")
    assert build_auth_headers("ann")["Authorization"].split()[1] not in caplog.text


async def test_bad_tokens_are_refused():
    async with (
        open_test_server(user_name_agent, jwt_secret=SECRET) as server,
        open_http_client(server) as client,
    ):
        for headers in (
            build_auth_headers(key="t" * 32),
            build_auth_headers(key=None, algorithm="none"),
            build_auth_headers(exp=time.time() - 1),
            build_auth_headers(exp=None),
            build_auth_headers(nbf=time.time() + 3600),
            build_auth_headers(aud="another service"),
            build_auth_headers(""),
            build_auth_headers(5),
            {"Authorization": b"Bearer \xff.\xff.\xff"},
            {"Authorization": "Basic YTpi"},
        ):
            response = await request_user_name(client, headers)
            assert parse_error(response) == (401, "unauthorized")
            assert response.headers["www-authenticate"] == "Bearer"
        skewed_token = build_auth_headers(iat=time.time() + 5)["Authorization"].replace(
            "Bearer", "bearer "
        )
        assert (await request_user_name(client, {"Authorization": skewed_token})).json()[
            "content"
        ] == "ann"


async def test_jwks_keys_are_cached_and_refetched_after_rotation(mock_clock):
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("old", "new")}
    published, fetches, issuer = ["old"], [], QuartTrio(__name__)

    @issuer.get("/keys")
    async def get_key_set():
        fetches.append(1)
        as_jwk = jwt.algorithms.ECAlgorithm.to_jwk
        return {
            "keys": [
                as_jwk(keys[key_id].public_key(), True) | {"kid": key_id} for key_id in published
            ]
        }

    def build_signed_headers(key_id, **claims):
        return build_auth_headers(
            "ann", keys[key_id], "ES256", {"kid": key_id}, **{"iss": "i", "aud": "a", **claims}
        )

    async with serve_app(issuer) as provider:
        options = {"jwks_url": f"{provider.url}/keys", "jwt_issuer": "i", "jwt_audience": "a"}
        async with (
            open_test_server(user_name_agent, **options) as server,
            open_http_client(server) as client,
        ):
            assert (await request_user_name(client, build_signed_headers("old"))).json()[
                "content"
            ] == "ann"
            for headers in (
                build_signed_headers("new"),
                build_signed_headers("old", iss="other"),
                build_signed_headers("old", aud="other"),
                build_auth_headers(headers={"kid": "old"}, iss="i", aud="a"),
            ):
                assert (await request_user_name(client, headers)).status_code == 401
            assert len(fetches) == 1
            published.append("new")
            mock_clock.jump(6)
            # The jump expires the first client's idle connection.
            async with open_http_client(server) as new_client:
                response = await request_user_name(new_client, build_signed_headers("new"))
            assert response.status_code == 200


async def test_a_custom_function_authenticates():
    async def authenticate(request):
        await trio.lowlevel.checkpoint()
        return request.cookies.get("user")

    async with (
        open_test_server(user_name_agent, authenticate=authenticate) as server,
        open_http_client(server) as client,
    ):
        assert (await request_user_name(client, {"Cookie": "user=cy"})).json()["content"] == "cy"
        assert parse_error(await request_user_name(client, {})) == (401, "unauthorized")


async def test_metrics_need_the_metrics_scope():
    async with (
        open_test_server(user_name_agent, jwt_secret=SECRET) as server,
        open_http_client(server) as client,
    ):
        for claims, expected_status in [
            ({}, 403),
            ({"scope": "nometrics metrics:read"}, 403),
            ({"scope": {"metrics": False}}, 403),
            ({"scope": "openid metrics"}, 200),
            ({"scp": ["metrics"]}, 200),
        ]:
            response = await client.get("/metrics", headers=build_auth_headers(**claims))
            assert response.status_code == expected_status, claims


async def test_a_custom_authenticator_grants_the_metrics_scope_through_claims():
    users = {"ann": "ann", "monitor": User("monitor", {"scope": "metrics"})}
    async with (
        open_test_server(
            user_name_agent, authenticate=lambda request: users[request.headers["User"]]
        ) as server,
        open_http_client(server) as client,
    ):
        assert parse_error(await client.get("/metrics", headers={"User": "ann"})) == (
            403,
            "forbidden",
        )
        assert (await client.get("/metrics", headers={"User": "monitor"})).status_code == 200
        assert (await request_user_name(client, {"User": "monitor"})).json()["content"] == "monitor"


async def test_the_rate_limit_is_per_user_and_returns_429():
    async with (
        open_test_server(ControllableAgent(), jwt_secret=SECRET, max_turns_per_minute=1) as server,
        open_http_client(server) as client,
    ):
        first, second, other = [
            await request_user_name(client, build_auth_headers(user))
            for user in ("ann", "ann", "bob")
        ]
        assert (first.status_code, other.status_code) == (200, 200)
        assert parse_error(second) == (429, "rate_limited")
        assert 0 < int(second.headers["retry-after"]) <= 60


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"jwt_secret": "s" * 31}, "32 bytes"),
        ({"jwt_secret": ""}, "32 bytes"),
        ({"jwks_url": "http://localhost/keys"}, "jwt_issuer"),
        ({"jwt_secret": SECRET, "authenticate": print}, "only one"),
        ({"jwt_audience": "a"}, "need jwt_secret"),
        ({"allow_origin": "app.example"}, "https://"),
        ({"store": "mysql://user:password@localhost"}, "not a mysql:// URL$"),
        ({"max_wall": 5}, "no option max_wall"),
    ],
)
def test_unsafe_or_wrong_settings_are_refused_at_start(options, cause):
    with pytest.raises(ConfigError, match=cause):
        create_app(echo_agent, **options)


def test_create_app_reads_the_commands_variables(monkeypatch):
    monkeypatch.setenv("TRIOFLUX_ALLOW_HOST", "a.example, b.example")
    monkeypatch.setenv("TRIOFLUX_MAX_BODY_BYTES", "7")
    settings = create_app(echo_agent, max_body_bytes=9).extensions["trioflux"].settings
    assert (settings.allow_host, settings.max_body_bytes) == (("a.example", "b.example"), 9)
    assert settings.store == "trioflux.db"
    monkeypatch.setenv("TRIOFLUX_STALL_SECONDS", "soon")
    with pytest.raises(ConfigError, match="TRIOFLUX_STALL_SECONDS"):
        create_app(echo_agent)
