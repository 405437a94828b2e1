"""An MCP server that writes each payment to the file it is given. It serves stdio or HTTP."""

import json
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

TOOL = {
    "name": "pay",
    "description": "Pay someone.",
    "inputSchema": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
}


def pay(file, name):
    with Path(file).open("a") as payments:
        print(name, file=payments)
    failed = name == "fails"
    return {
        "content": [{"type": "text", "text": "no reply from the bank" if failed else f"paid {name}"}],
        "isError": failed,
    }


def result_of(file, method, parameters):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "bank", "version": "1"}}
        return about | {"protocolVersion": parameters["protocolVersion"]}
    return pay(file, **parameters["arguments"]) if method == "tools/call" else {"tools": [TOOL]}


def reply_to(file, request):
    result = result_of(file, request["method"], request.get("params"))
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result})


class OverHttp(BaseHTTPRequestHandler):
    def __init__(self, file, *connection):
        self.file = file
        super().__init__(*connection)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = reply_to(self.file, request).encode() if "id" in request else b""
        self.send_response(200 if reply else 202)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


if __name__ == "__main__":
    # The protocol is spoken by hand because each call starts a server, and the SDK takes a second to import.
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            print(reply_to(sys.argv[1], request), flush=True)
