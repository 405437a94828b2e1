"""Sharing a TLS context and skipping the SDK's type walks change nothing on the wire."""

import json
import ssl
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import openai
import pytest
import trustme
from crewai import LLM
from openai.types.chat import ChatCompletionMessage

MESSAGE = {"role": "assistant", "content": "hello"}
HEAD = {"id": "1", "created": 0, "model": "m"}
REPLY = {**HEAD, "object": "chat.completion", "choices": [{"index": 0, "finish_reason": "stop", "message": MESSAGE}]}


@contextmanager
def provider(tls=None):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(
                (self.path, self.headers.get("Cookie"), self.rfile.read(int(self.headers["Content-Length"])))
            )
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Set-Cookie", "session=mine")
            self.end_headers()
            self.wfile.write(json.dumps(REPLY).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}", requests
        server.shutdown()


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def private(tmp_path, monkeypatch):
    """Start a provider under a private authority, which SSL_CERT_FILE names."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    def start(client_certificate=ssl.CERT_NONE):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.verify_mode = client_certificate
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        authority.configure_trust(tls)
        return started.enter_context(provider(tls))[0]

    with ExitStack() as started:
        yield start


def ask(url):
    return LLM(model="openai/gpt-4o-mini", base_url=url, api_key="none", max_retries=0).call("hi")


def test_the_users_ca_bundle_applies_until_it_is_replaced(private, in_job, tmp_path):
    url = private()
    assert in_job(lambda: ask(url)) == "hello"
    trustme.CA().cert_pem.write_to_path(tmp_path / "new.pem")
    (tmp_path / "new.pem").replace(tmp_path / "ca.pem")
    with pytest.raises(ConnectionError):
        in_job(lambda: ask(url))


def test_a_private_authority_is_not_trusted_once_it_is_no_longer_named(private, in_job, monkeypatch):
    url = private()
    assert in_job(lambda: ask(url)) == "hello"
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(ConnectionError):
        in_job(lambda: ask(url))


@pytest.mark.filterwarnings("ignore:`cert=...` is deprecated")
def test_a_client_certificate_is_sent_by_its_own_client_alone(private, in_job, tmp_path):
    url = private(ssl.CERT_REQUIRED)

    def post_with_certificate():
        with httpx.Client(cert=str(tmp_path / "client.pem")) as client:
            return client.post(url, json={}).status_code

    assert in_job(post_with_certificate) == 200
    with pytest.raises(ConnectionError):
        in_job(lambda: ask(url))


def test_a_proxy_applies(in_job, monkeypatch):
    with provider() as (url, arrived), provider() as (proxy, proxied):
        in_job(lambda: ask(url))
        monkeypatch.setenv("HTTP_PROXY", proxy)
        in_job(lambda: ask(url))
    assert [path for path, *_ in arrived + proxied] == ["/chat/completions", f"{url}/chat/completions"]


def test_jobs_share_no_cookies(in_job):
    with provider() as (url, requests):
        for _ in range(2):
            in_job(lambda: ask(url))
    assert [cookie for _, cookie, _ in requests] == [None, None]


def client_of(handle):
    transport = httpx.MockTransport(handle)
    return openai.OpenAI(api_key="none", base_url="http://127.0.0.1", http_client=httpx.Client(transport=transport))


CALL = {"id": "c", "type": "function", "function": {"name": "pay", "arguments": "{}"}}


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": [{"type": "text", "text": "é", "cache_control": {"type": "ephemeral"}}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "assistant", "tool_calls": (CALL,), "name": openai.omit},
        ChatCompletionMessage(role="assistant", content="a model"),
    ],
)
def test_the_same_bytes_are_sent(in_job, message):
    sent = []
    client = client_of(lambda request: sent.append(request.content) or httpx.Response(200, json=REPLY))
    tools = [{"type": "function", "function": {"name": "pay", "parameters": {"type": "object"}, "strict": True}}]

    def send():
        client.chat.completions.create(model="m", messages=[message], tools=tools, temperature=0.5)

    send()
    in_job(send)
    assert sent[0] == sent[1]


def test_the_same_chunks_are_read_however_they_stray_from_the_schema(in_job):
    head = HEAD | {"object": "chat.completion.chunk"}
    chunks = [
        head | {"choices": [{"index": 0, "delta": {"content": "a", "reasoning": "extra"}}], "obfuscation": "x"},
        head | {"choices": [{"index": 0, "delta": {"tool_calls": [CALL | {"index": 0}]}, "finish_reason": None}]},
        head | {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3}},
        head | {"choices": [{"index": "0", "delta": {}, "finish_reason": "eos"}], "created": 1.0},
        {"object": "", "choices": []},
    ]
    text = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    client = client_of(lambda _: httpx.Response(200, text=text, headers={"Content-Type": "text/event-stream"}))

    def read():
        stream = client.chat.completions.create(model="m", messages=[], stream=True)
        return [(repr(chunk), chunk.to_dict(warnings=False)) for chunk in stream]

    assert in_job(read) == read()
