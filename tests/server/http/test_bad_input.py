"""Requests as they really arrive. Each gets a clear answer, and a refused one starts nothing."""

import json
import socket
from urllib.parse import quote

import pytest

from support.sidecar import TOKEN
from support.world import script

MAX_INPUT = 1_048_576


def post(sidecar, content, path="/jobs", **headers):
    return sidecar.http.post(path, content=content, headers={"Idempotency-Key": "k", **headers})


def exchange(sidecar, *lines):
    """Send a request's head as it is written, and return the first line of the reply."""
    with socket.create_connection(("127.0.0.1", sidecar.http.base_url.port), timeout=40) as connection:
        connection.sendall(b"\r\n".join([*lines, b"Host: localhost", b"", b""]))
        with connection.makefile("rb") as reply:
            return reply.readline().decode()


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (b"{", "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b'{"a": NaN}', "body.input.a is NaN"),
        (b'{"a": [1e999]}', "body.input.a[0] is NaN or infinite"),
        (b'{"a": "\\ud800"}', "lone surrogate"),
        (b'{"\\udfff": 1}', "lone surrogate"),
        (b'{"a": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b'{"a": ' + b"[" * 150 + b"]" * 150 + b"}", "nested"),
        (b'{"a": ' + b"[" * 200_000 + b"]" * 200_000 + b"}", "nested"),
        (b"null", "input"),
        (b'{}, "timeout_ms": true', "timeout_ms"),
        (b'{}, "timeout_ms": 3600001', "timeout_ms"),
        (b'{}, "operation": ["run"]', "operation"),
        (b'{}, "operation": "run\\n"', "operation"),
        (b'{"command_type": []}, "operation": "memory_reset"', "command_type"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_bad_body_is_422(sidecar, tag, value, named):
    reply = post(sidecar, b'{"crew_id": "one", "action_id": "%s", "input": %s}' % (tag.encode(), value))
    assert reply.status_code == 422 and named in reply.text
    assert sidecar.http.get(f"/jobs/{tag}").status_code == 404


@pytest.mark.parametrize("path", ["/jobs", "/runs/stream", "/jobs/x/cancel", "/receipts/x/resolve"])
@pytest.mark.parametrize("content", [b"", b"[]", b"7", b"\0\0\0", b"a=b"])
def test_a_body_that_is_no_object_is_refused_everywhere(sidecar, path, content):
    reply = post(sidecar, content, path)
    assert reply.status_code in (404, 422) and reply.json()["detail"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_from_a_saved_file_reads_like_a_clean_one(sidecar, tag, encoding):
    given = {"a": script(tag), "name": "Zoë"}
    text = json.dumps({"crew_id": "one", "action_id": tag, "input": given}, indent=2, ensure_ascii=False)
    saved = post(sidecar, text.replace("\n", "\r\n").encode(encoding)).raise_for_status()
    assert saved.json() == sidecar.run(tag, given).json()


def test_input_is_measured_to_the_byte_in_utf8(sidecar, tag):
    given = {"a": script(tag), "b": "é" * 400_000}
    given["b"] += "x" * (MAX_INPUT - len(json.dumps(given, ensure_ascii=False, separators=(",", ":")).encode()))
    assert sidecar.run(tag, given | {"b": given["b"] + "x"}).status_code == 413
    assert sidecar.run(tag, given).status_code == 200


def test_an_oversize_body_is_refused_with_or_without_a_length(sidecar):
    head = (b"POST /jobs HTTP/1.1", b"Authorization: Bearer " + TOKEN.encode())
    assert " 413 " in exchange(sidecar, *head, b"Content-Length: 9000000000")
    assert post(sidecar, iter([b" " * 100_000] * 12)).status_code == 413
    assert post(sidecar, b"{}", **{"Content-Encoding": "gzip"}).status_code == 415


@pytest.mark.parametrize(
    "value",
    [b"", b"Bearer", b"Bearer \xff\xfe", b"Basic " + TOKEN.encode(), b"Bearer " + b"x" * 16_384],
    ids=lambda value: ascii(value[:10]),
)
def test_the_token_is_checked_before_the_body_is_invited(sidecar, value):
    head = (b"POST /jobs HTTP/1.1", b"Content-Length: 10", b"Expect: 100-continue")
    assert " 401 " in exchange(sidecar, *head, b"Authorization: " + value)


@pytest.mark.parametrize("path", [b"/openapi.json", b"/jobs", b"/flows/x", b"/receipts", b"/absent"])
def test_nothing_is_told_without_a_token(sidecar, path):
    assert " 401 " in exchange(sidecar, b"GET %s HTTP/1.1" % path)


def test_a_request_that_is_not_http_leaves_no_token_in_the_log(sidecar):
    assert " 400 " in exchange(sidecar, b"GET /health HTTP/1.1", b"Authorization: Bearer %s\x01" % TOKEN.encode())
    assert TOKEN[:20] not in (sidecar.folder / "sidecar.log").read_text()


@pytest.mark.parametrize(
    ("key", "status"), [(b"k" * 512, 200), (b"\xe9", 200), (b"k" * 513, 400), (b"a\tb", 400)], ids=range(4)
)
def test_idempotency_keys(sidecar, tag, key, status):
    assert sidecar.run(tag, {"a": script(tag)}, key=key).status_code == status


@pytest.mark.parametrize(
    "action", ["a/b", "a?b", "a#b", "a%2Fb", "a\\b", "..", " a", "a\n", "a\0b", "", "x" * 257], ids=ascii
)
def test_an_id_that_could_not_be_read_back_is_refused(sidecar, action):
    reply = sidecar.run(action, {})
    assert reply.status_code == 422 and "action_id" in reply.text


@pytest.mark.parametrize("action", ["stream", "{a b}", "100%", "é✓😀" * 85, "'; --", "a+b&c=d;e", "<b>"], ids=range(7))
def test_any_other_id_can_be_read_and_cancelled(sidecar, tag, action):
    sidecar.run(action, {"a": script(tag)}).raise_for_status()
    path = f"/jobs/{quote(action, safe='')}"
    assert (
        sidecar.http.get(path).json()["action_id"] == sidecar.http.get(f"{path}/events").json()["action_id"] == action
    )
    cancel = sidecar.http.post(f"{path}/cancel", json={"crew_id": "one", "action_id": action})
    assert cancel.json()["status"] == "completed"


@pytest.mark.parametrize("route", ["/jobs/{}", "/jobs/{}/events", "/jobs/{}/timeline", "/flows/{}", "/receipts/{}"])
@pytest.mark.parametrize("name", ["absent", "%00", "%FF", "%ED%A0%80", "a%2Fb", "x" * 3000], ids=lambda name: name[:9])
def test_an_unknown_id_is_404(sidecar, route, name):
    reply = sidecar.http.get(route.format(name))
    assert reply.status_code == 404 and reply.json()["detail"]


def test_resume_and_fork_of_an_unknown_id_start_nothing(sidecar, tag):
    assert sidecar.http.post(f"/jobs/{tag}/resume").status_code == 404
    assert sidecar.http.post(f"/jobs/{tag}/fork", json={"action_id": f"{tag}-fork"}).status_code == 404
    assert {sidecar.http.get(f"/jobs/{name}").status_code for name in (tag, f"{tag}-fork")} == {404}


def test_bad_queries_and_cancels(sidecar, tag):
    sidecar.run(tag, {"a": script(tag)}).raise_for_status()
    statuses = {
        f"/jobs/{tag}/events?cursor=-1": 416,
        f"/jobs/{tag}/events?cursor={10**30}": 416,
        f"/jobs/{tag}/events?cursor=1.5": 422,
        "/jobs?status=lost": 422,
        "/jobs?limit=0": 422,
        "/jobs?crew_id=%00": 422,
        "/jobs?crew_id=%ED%A0%80": 200,
        "/receipts?cursor=%00": 422,
    }
    assert {path: sidecar.http.get(path).status_code for path in statuses} == statuses
    for more, status in (({"action_id": "other"}, 400), ({"reason": "x" * 2049}, 422), ({"surplus": 1}, 422)):
        body = {"crew_id": "one", "action_id": tag, **more}
        assert sidecar.http.post(f"/jobs/{tag}/cancel", json=body).status_code == status
    wrong_method = sidecar.http.put("/jobs")
    assert wrong_method.status_code == 405 and "POST" in wrong_method.headers["Allow"]
