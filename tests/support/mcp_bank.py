"""An MCP server that writes each payment to the file it is given. It serves stdio."""

import json
import sys
from pathlib import Path

TOOL = {
    "name": "pay",
    "description": "Pay someone.",
    "inputSchema": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
}


def pay(name):
    with Path(sys.argv[1]).open("a") as payments:
        print(name, file=payments)
    failed = name == "fails"
    return {
        "content": [{"type": "text", "text": "no reply from the bank" if failed else f"paid {name}"}],
        "isError": failed,
    }


def result_of(method, parameters):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "bank", "version": "1"}}
        return about | {"protocolVersion": parameters["protocolVersion"]}
    return pay(**parameters["arguments"]) if method == "tools/call" else {"tools": [TOOL]}


if __name__ == "__main__":
    # The protocol is spoken by hand because each call starts a server, and the SDK takes a second to import.
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            reply = {
                "jsonrpc": "2.0",
                "id": request["id"],
                "result": result_of(request["method"], request.get("params")),
            }
            print(json.dumps(reply), flush=True)
