"""Notes where a program's Python processes try to connect, and lets nothing leave loopback."""

import os
from collections.abc import Callable
from pathlib import Path

_GUARD = """
import os, sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        target = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        target = arguments[0]
    elif event in ("builtins.input", "webbrowser.open"):
        target = event
    else:
        return
    with open(os.path.join(os.path.dirname(__file__), "attempts"), "a") as file:
        print(target, file=file)
    if target != "127.0.0.1":
        raise OSError("refused by the test")

sys.addaudithook(watch)
"""


def guard(env: dict[str, str], folder: Path) -> Callable[[], set[str]]:
    """Put the guard in this environment. The function returned gives the hosts and prompts that were tried."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(_GUARD)
    (folder / "attempts").touch()
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), env.get("PYTHONPATH")]))
    return lambda: set((folder / "attempts").read_text().split())
