"""What each kind of client is seen to do, against servers on loopback."""

import asyncio
import http.server
import json
import smtplib
import socket
import sqlite3
import ssl
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import aiohttp
import httpx
import pytest
import requests
import trustme
from crewai.tools import tool

from crewledger.flows.testing import call
from support.ordinary import crew_of, flow_of
from support.sidecar import free_port


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.on_request()
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


@contextmanager
def web_server(context=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.host, server.on_request = f"127.0.0.1:{server.server_port}", lambda: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module", params=["http", "https"])
def site(request, tmp_path_factory):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with web_server(context if request.param == "https" else None) as server:
        server.bundle = str(tmp_path_factory.mktemp("tls") / "authority.pem")
        authority.cert_pem.write_to_path(server.bundle)
        server.trust = ssl.create_default_context(cafile=server.bundle)
        server.url = f"{request.param}://{server.host}/hooks/secret?token=secret"
        yield server


@pytest.fixture
def contact_in(open_runtime):
    """Runs a function as a step, and gives the contact that the timeline shows for it."""

    def run(work):
        runtime = open_runtime(flow_of(lambda flow: work()))
        job = runtime.inspect(runtime.start("it").action_id)
        assert job.status == "completed", job.timeline[-1].error
        [step] = [entry for entry in job.timeline if entry.kind == "step"]
        return step.contact

    return run


def failing(error, work):
    def fail():
        with pytest.raises(error):
            work()

    return fail


def by_requests(method, url, bundle, trust):
    with requests.Session() as session:
        session.trust_env = False
        session.request(method, url, verify=bundle)


def by_urllib(method, url, bundle, trust):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust))
    opener.open(urllib.request.Request(url, method=method)).close()


def by_async_httpx(method, url, bundle, trust):
    async def send():
        async with httpx.AsyncClient(verify=trust, trust_env=False) as client:
            await asyncio.gather(client.request(method, url))

    asyncio.run(send())


def by_aiohttp(method, url, bundle, trust):
    async def send():
        async with aiohttp.ClientSession() as session:
            await session.request(method, url, ssl=trust)

    asyncio.run(send())


@pytest.mark.parametrize("client", [by_requests, by_urllib, by_async_httpx, by_aiohttp])
def test_a_request_is_known_by_its_method_and_host_and_a_post_outweighs_a_get(client, site, contact_in):
    address = site.url, site.bundle, site.trust
    assert contact_in(lambda: client("GET", *address)) == f"GET {site.host}"
    assert contact_in(lambda: [client(method, *address) for method in ("GET", "POST", "PUT")]) == f"POST {site.host}"


def test_contact_on_a_pooled_connection_is_on_disk_before_the_server_hears_of_it(
    site, contact_in, tmp_path, monkeypatch
):
    def stored():
        for path in (tmp_path / "state").glob("*.sqlite3"):
            with closing(sqlite3.connect(path)) as store:
                if store.execute("SELECT 1 FROM sqlite_master WHERE name = 'journal'").fetchone():
                    seen.extend(store.execute("SELECT repeatable, body_json FROM journal WHERE kind = 'step'"))

    seen = []
    with httpx.Client(verify=site.trust, trust_env=False) as pool:
        pool.get(url := site.url)
        monkeypatch.setattr(site, "on_request", stored)
        contact_in(lambda: pool.post(url, json={"card": "secret"}).status_code)
    [(repeatable, body)] = seen
    assert (repeatable, json.loads(body)["contact"]) == (
        0,
        {"kind": "request", "target": f"POST {site.host}", "safe": False},
    )
    assert "secret" not in body


@pytest.mark.parametrize(("method", "tries", "uncertain"), [("GET", 2, 0), ("POST", 1, 1)])
@pytest.mark.parametrize("native", [True, False])
def test_a_tool_that_raised_is_called_again_only_after_safe_requests(method, tries, uncertain, native, open_runtime):
    heard = []
    with web_server() as server:
        server.on_request, url = lambda: heard.append(method), f"http://{server.host}"

        @tool("status")
        def status() -> str:
            """Look up the order."""
            httpx.request(method, url, trust_env=False)
            if len(heard) == 1:
                raise ConnectionError("busy")
            return "shipped"

        crew = crew_of([call("status"), *[call("status")] * native, "{results}"], status)
        crew.agents[0].llm.native = native
        job = open_runtime(crew).start("it")
    assert (len(heard), len(job.uncertain_effects)) == (tries, uncertain)


def test_a_refused_connection_is_no_contact(contact_in):
    address = "127.0.0.1", free_port()
    assert contact_in(failing(OSError, lambda: socket.create_connection(address))) is None


def test_a_datagram_and_http_2(contact_in):
    with socket.socket(type=socket.SOCK_DGRAM) as receiver, socket.socket(type=socket.SOCK_DGRAM) as sender:
        receiver.bind(("127.0.0.1", 0))
        address = receiver.getsockname()
        assert contact_in(lambda: sender.sendto(b"orders:1|c", address)) == f"send to 127.0.0.1:{address[1]}"
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        httpx.Client(http1=False, http2=True, trust_env=False) as client,
    ):
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        timeout = httpx.Timeout(30, read=0.01)
        seen = contact_in(failing(httpx.ReadTimeout, lambda: client.get(f"http://{host}", timeout=timeout)))
        assert seen == f"cannot tell: HTTP/2 to {host}"


def test_smtplib(contact_in):
    from aiosmtpd.controller import Controller
    from aiosmtpd.handlers import Sink

    server = Controller(Sink(), hostname="127.0.0.1", port=(port := free_port()), ready_timeout=60)
    server.start()
    try:
        with smtplib.SMTP("127.0.0.1", port, local_hostname="localhost") as mail:
            assert contact_in(lambda: mail.sendmail("a@shop.test", "b@shop.test", "Hi")) == f"send to 127.0.0.1:{port}"
    finally:
        server.stop()


@pytest.mark.slow
def test_boto3_with_its_own_threads(contact_in, monkeypatch, tmp_path):
    import boto3
    from botocore.config import Config

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    (tmp_path / "report").write_text("all")
    with web_server() as server:
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}
        storage = boto3.client("s3", endpoint_url=f"http://{server.host}", config=Config(proxies={}), **keys)
        assert contact_in(lambda: storage.meta.region_name) is None
        assert (
            contact_in(lambda: storage.upload_file(str(tmp_path / "report"), "bucket", "key")) == f"PUT {server.host}"
        )


@pytest.mark.slow
def test_grpc(contact_in):
    import grpc

    server, options = grpc.server(ThreadPoolExecutor(1)), [("grpc.enable_http_proxy", 0)]
    handlers = {"Pay": grpc.unary_unary_rpc_method_handler(lambda request, context: request)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bank", handlers)])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()

    async def pay_async():
        async with grpc.aio.insecure_channel(address, options) as channel:
            return await channel.unary_unary("/Bank/Pay")(b"5")

    try:
        with grpc.insecure_channel(address, options) as channel:
            pay = channel.unary_unary("/Bank/Pay")
            assert contact_in(lambda: bool(pay)) is None
            for work in (lambda: pay(b"5"), lambda: pay.future(b"5").result(), lambda: asyncio.run(pay_async())):
                assert contact_in(work) == "cannot tell: a call through the native module grpc"
    finally:
        server.stop(None).wait()


@pytest.mark.cluster
def test_psycopg_counts_for_the_user_and_not_for_the_jobs_own_store(postgres):
    import psycopg

    from crewledger.flows import Runtime
    from crewledger.flows.testing import ScriptedModel

    with psycopg.connect(postgres.new_database(), autocommit=True) as shop:
        flow = flow_of(
            lambda flow: ScriptedModel().call("Hello"), lambda flow: shop.execute("CREATE TABLE orders ()").rowcount
        )
        with Runtime({"it": flow}, postgres.new_database()) as runtime:
            job = runtime.inspect(runtime.start("it").action_id)
        contacts = [entry.contact for entry in job.timeline if entry.kind == "step"]
        assert contacts == [None, f"use PostgreSQL at {shop.info.host}"]
