"""Temporal Cloud refuses an API key on a call that names no namespace. A server on loopback stands in for it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from crewledger.server.dispatch.cluster.temporal import Temporal, connect

pytestmark = pytest.mark.cluster

SERVING = b"\x08\x01"


class Cloud(grpc.GenericRpcHandler):
    def __init__(self):
        self.namespaces = {}

    def service(self, call):
        method = call.method.rpartition("/")[2]
        self.namespaces[method] = [value for name, value in call.invocation_metadata if name == "temporal-namespace"]
        return grpc.unary_unary_rpc_method_handler(lambda *_: SERVING if method == "Check" else b"")


def test_every_call_names_its_namespace_once(monkeypatch):
    for name, value in {"NAMESPACE": "mine.a1b2c", "API_KEY": "key", "TLS": "false"}.items():
        monkeypatch.setenv(f"TEMPORAL_{name}", value)
    server = grpc.server(ThreadPoolExecutor(2), handlers=[cloud := Cloud()])
    port = server.add_insecure_port("127.0.0.1:0")

    async def probe():
        return await Temporal(await connect(f"127.0.0.1:{port}"), "store").reachable()

    server.start()
    try:
        assert asyncio.run(probe())
    finally:
        server.stop(0)
    assert cloud.namespaces == {method: ["mine.a1b2c"] for method in ("GetSystemInfo", "DescribeNamespace", "Check")}
