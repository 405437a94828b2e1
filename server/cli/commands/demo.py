"""`crewledger demo`: the worst moment for a crash, played with the real commands in real processes."""

from __future__ import annotations

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import click

from crewledger.flows.demo.outside import FILE_NAME
from crewledger.flows.runner.interpreter import module_command
from crewledger.server.cli.display import Exit, say
from crewledger.server.settings import PREFIX

_START = "start publish --operation-id post-1 --topic"
_STORY = (
    (
        "Publish an article, and kill the process after the effect but before the Flow has saved its state.",
        f"{_START} 'Durable agents' --action-id launch --crash-at after-receipt",
        Exit.CRASHED,
    ),
    ("The Flow's stage is still prepared, yet the ledger holds one effect.", "inspect launch", Exit.DONE),
    ("A new process resumes. It recovers the receipt, and does not publish again.", "resume launch", Exit.DONE),
    ("The same operation id with another topic is a conflict.", f"{_START} 'Something else'", Exit.FAILED),
)


@click.command()
@click.option(
    "--state-dir", type=click.Path(path_type=Path), help="Keep the demo's state, in a new folder inside this."
)
def demo(state_dir: Path | None) -> Exit:
    """Watch a Flow survive SIGKILL without publishing twice. Needs no key and no network."""
    if state_dir:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix="demo-", dir=state_dir.absolute())
    else:
        folder = click.get_current_context().with_resource(tempfile.TemporaryDirectory(prefix="crewledger-demo-"))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(PREFIX)}
    environment[f"{PREFIX}STATE_DIR"] = folder
    for number, (narration, command, expected) in enumerate(_STORY, 1):
        say(f"{number}. {narration}", bold=True)
        say(f"$ crewledger {command}")
        program = [*module_command("crewledger.server"), *shlex.split(command)]
        code = subprocess.run(program, env=environment, check=False).returncode
        say(f"(exit code {code})\n")
        if code != expected:
            say(f"crewledger: that should have exited with {expected}", err=True)
            return Exit.FAILED
    published = len(Path(folder, FILE_NAME).read_text().splitlines())
    say(f"Articles that the outside world received: {published}", bold=True)
    if state_dir:
        say(f"The state is in {folder}")
    return Exit.DONE if published == 1 else Exit.FAILED
