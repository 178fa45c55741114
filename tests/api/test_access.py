"""API keys and their scopes, and what protects a server that has none."""

import json
import re
import socket
import traceback
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.load import post
from tests.support.server import Server, assert_problem, wait_for
from trtbuild import InputError
from trtbuild_api.service.settings import Settings

KEYS = {
    "secret-b": {"build"},
    "secret-i": {"infer"},
    "secret-bi": {"build", "infer"},
    "secret-all": {"build", "infer"},
}
SCOPES = {
    (): [
        "GET /healthz",
        "GET /readyz",
        "GET /v2/health/live",
        "GET /v2/health/ready",
        "GET /v1/graph.schema.json",
    ],
    ("infer",): [
        "GET /v2",
        "GET /v2/models/{ref}",
        "GET /v2/models/{ref}/ready",
        "GET /v2/models/{ref}/config",
        "POST /v2/repository/index",
        "POST /v2/models/{ref}/infer",
        "POST /v1/images/decode",
        "POST /v1/videos/decode",
        "POST /v1/engines/{ref}/predict",
        "POST /v1/engines/{ref}/video",
    ],
    ("build", "infer"): [
        "GET /metrics",
        "GET /v1/names",
        "GET /v1/names/{name}",
        "GET /v1/engines",
        "GET /v1/engines/{ref}",
    ],
    ("build",): [
        "POST /v1/builds",
        "POST /v1/engines/{ref}/rebuild",
        "GET /v1/workers",
        "GET /v1/builds",
        "GET /v1/builds/{id}",
        "DELETE /v1/builds/{id}",
        "GET /v1/builds/{id}/log",
        "GET /v1/builds/{id}/events",
        "DELETE /v1/engines/{ref}",
        "GET /v1/engines/{ref}/plan",
        "GET /v1/engines/{ref}/bundle",
        "GET /v1/engines/{ref}/exports/{format}",
        "POST /v1/engines/{ref}/exports/{format}",
        "PUT /v1/names/{name}",
        "DELETE /v1/names/{name}",
        "POST /v1/names/{name}/rollback",
        "POST /v1/names/{name}/upgrade",
        "POST /v1/prune",
        "POST /v1/engines/{ref}/evaluations",
        "GET /v1/engines/{ref}/evaluations",
        "GET /v1/evaluations",
        "GET /v1/evaluations/{id}",
        "DELETE /v1/evaluations/{id}",
        "GET /v1/evaluations/{id}/log",
        "GET /v1/evaluations/{id}/events",
    ],
}
ROUTES = {route: set(scopes) for scopes, routes in SCOPES.items() for route in routes}


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    keys = "secret-b:build, secret-i:infer,secret-bi:build+infer,secret-all"
    with Server(tmp_path_factory.mktemp("keyed"), api_keys=keys) as server:
        yield server


@pytest.fixture(scope="module")
def keyless(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("keyless"), allowed_hosts="Builder.test") as server:
        yield server


def call(server, route, headers=None):
    method, path = re.sub(r"\{\w+\}", "absent", route).split()
    return server.http.request(method, path, headers=headers)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_the_document_has_these_routes_and_says_which_need_a_key(keyed):
    document = keyed.http.get("/openapi.json").json()
    needs_key = {
        f"{method.upper()} {path}": bool(operation.get("security", document["security"]))
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    }
    assert needs_key == {route: bool(scopes) for route, scopes in ROUTES.items()}


@pytest.mark.parametrize("route", [route for route, scopes in ROUTES.items() if scopes])
def test_a_route_needs_a_key_with_its_scope(keyed, keyless, route):
    for headers in (None, bearer("secret"), bearer("secret-b:build"), {"Authorization": "Basic secret-all"}):
        refused = call(keyed, route, headers)
        assert_problem(refused, 401, "Authorization: Bearer")
        assert refused.headers["www-authenticate"] == "Bearer"
    for key, granted in KEYS.items():
        response = call(keyed, route, bearer(key))
        if granted & ROUTES[route]:
            assert response.status_code == call(keyless, route).status_code
            assert response.status_code in (200, 404, 422)
        else:
            assert_problem(response, 403, f"{min(ROUTES[route])} scope")


@pytest.mark.parametrize("route", [*SCOPES[()], "GET /", "GET /web/app.js", "GET /docs", "GET /openapi.json"])
def test_open_routes_need_no_key(keyed, route):
    assert call(keyed, route).status_code == 200


@pytest.mark.parametrize(
    "route", ["GET /v2/models/a/versions/1", "POST /v2/models/a/versions/1/infer", "GET /absent"]
)
def test_undocumented_routes_need_a_key(keyed, route):
    assert_problem(call(keyed, route), 401)


def test_with_a_key_any_host_and_origin_will_do(keyed):
    headers = bearer("secret-all") | {"Host": "other.test", "Origin": "https://another.test"}
    assert call(keyed, "GET /v1/builds", headers).status_code == 200


def test_keys_stay_out_of_the_log(keyed):
    for key in (*KEYS, "secret-mistyped"):
        call(keyed, "GET /v1/builds", bearer(key))
    call(keyed, "GET /v1/builds?key=secret-all", {"X-Request-Id": "the-last-request"})
    wait_for(lambda: "the-last-request" in keyed.log.read_text())
    assert "secret-" not in keyed.log.read_text()


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": "other.test"},
        {"Host": "localhost.other.test", "Origin": "http://localhost.other.test"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
    ids=str,
)
def test_without_keys_other_sites_are_refused(keyless, headers):
    for route in (route for route, scopes in ROUTES.items() if scopes):
        assert_problem(call(keyless, route, headers), 403, "API keys")


def test_without_keys_the_page_and_curl_work(keyless):
    for headers in (
        {},
        {"Origin": keyless.url, "Sec-Fetch-Site": "same-origin"},
        {"Sec-Fetch-Site": "none"},
        {"Host": "localhost:8000", "Origin": "http://localhost:8000"},
        {"Host": "[::1]:8000"},
        {"Host": "builder.test", "Origin": "https://builder.test"},
    ):
        assert call(keyless, "GET /v1/builds", headers).status_code == 200
        assert_problem(call(keyless, "POST /v1/builds", headers), 422, "model")
    assert call(keyless, "GET /", {"Sec-Fetch-Site": "cross-site"}).status_code == 200  # a link
    assert call(keyless, "GET /healthz", {"Host": "other.test"}).status_code == 200  # a probe


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "builder.test", ""])
def test_other_addresses_need_a_key_or_the_opt_out(host, monkeypatch):
    for keys in ("", " , "):
        with pytest.raises(InputError, match="TRTBUILD_API_KEYS"):
            Settings.read(host=host, api_keys=keys)
    assert Settings.read(host=host, api_keys="secret").host == host
    monkeypatch.setenv("TRTBUILD_ALLOW_UNAUTHENTICATED", "true")
    assert Settings.read(host=host).host == host


def test_loopback_is_the_default_and_needs_no_key():
    assert Settings.read().host == "127.0.0.1"
    for host in ("::1", "localhost"):
        assert Settings.read(host=host).host == host


@pytest.mark.parametrize(
    "keys", ["secret-a,secret-b:admin", "secret-a,secret- b", "secret-a,secret-b:", "a,:secret-b"]
)
def test_keys_stay_out_of_a_settings_error(keys, monkeypatch):
    monkeypatch.setenv("TRTBUILD_API_KEYS", keys)
    with pytest.raises(InputError, match=r"TRTBUILD_API_KEYS.*entry 2") as caught:
        Settings.read()
    assert "secret-" not in "".join(traceback.format_exception(caught.value))


def test_keys_stay_out_of_printed_settings():
    assert "secret-a" not in repr(Settings.read(api_keys="secret-a"))


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_refuses_an_unknown_query_parameter(keyless, route):
    assert_problem(call(keyless, f"{route}?lmit="), 422, "'lmit' is not a query parameter")


def test_a_bodys_limit_follows_the_route_and_not_the_paths_last_word(keyless):
    for name in ("builds", "rebuild", "infer", "predict"):
        assert_problem(keyless.http.put(f"/v1/names/{name}", content=bytes(2 << 20)), 413, "the limit of 1.")
    assert_problem(keyless.http.post("/v1/builds", files={"other": bytes(2 << 20)}), 422, "'other'")


def test_the_reference_needs_no_other_site(keyed):
    page = keyed.http.get("/docs").text
    links = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert "://" not in page and len(links) == 3
    assert [keyed.http.get(link).status_code for link in links] == [200] * 3


def test_a_path_cannot_forge_a_line_of_the_log(keyless):
    keyless.http.get("/a%0Ab%1B%C2%85%E2%80%A8%22", headers={"X-Request-Id": "forger"})
    (line,) = wait_for(lambda: [x for x in keyless.log.read_text().splitlines() if "forger" in x])
    assert line.isprintable() and json.loads(line)["path"] == '/a\nb\x1b\x85\u2028"'


def test_headers_are_bounded_and_a_refused_body_is_not_taken_for_them(keyless):
    with socket.create_connection(("127.0.0.1", keyless.http.base_url.port), timeout=180) as client:
        client.sendall(post("/v1/prune", bytes(3 << 20), "application/json"))
        client.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        answers = b""
        while b'"status":"ok"' not in answers:
            answers += (received := client.recv(4096))
            assert received, answers
        assert answers.startswith(b"HTTP/1.1 413")
        client.sendall(b"GET /healthz HTTP/1.1\r\nX-Long: ".ljust(2**20 + 1, b"a"))
        assert client.recv(12) == b"HTTP/1.1 431"
    chunked = keyless.http.post("/v1/prune", content=iter([bytes(1 << 19)] * 3))
    assert_problem(chunked, 413, "the limit of 1.")


def test_a_request_that_goes_quiet_is_ended(tmp_path):
    def answer(sent):
        with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=180) as client:
            client.sendall(sent)
            return client.makefile("rb").read()[:12]  # until the server closes it

    paths = ("/v1/builds", "/v1/images/decode", "/v2/repository/index")
    quiet = [post(path, bytes(99), "multipart/form-data; boundary=b")[:-99] for path in paths]
    quiet += [post("/v1/names/a", b"{}", "application/json").replace(b"POST", b"PUT")[:-1], b"GET /heal"]
    with Server(tmp_path, max_quiet_seconds=0.5, max_queued_builds=1) as server:
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(answer, [*quiet, b""])) == [b"HTTP/1.1 408"] * 5 + [b""]
        assert_problem(call(server, "POST /v1/builds"), 422, "model")  # its place in the queue is free
        assert 'queue="requests"} 0.0' in server.http.get("/metrics").text

        with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=180) as client:
            client.sendall(b"GET /web/swagger-ui-bundle.js HTTP/1.1\r\n\r\n" * 20)  # and never read
            held, process = client.getsockname(), psutil.Process(server.process.pid)
            assert client.recv(12) == b"HTTP/1.1 200"
            wait_for(lambda: held not in [x.raddr for x in process.net_connections()], 30, every=0.1)
