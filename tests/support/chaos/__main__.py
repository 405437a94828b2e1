import json
import tempfile
from pathlib import Path

import click

from support.chaos.killing import run_chaos


@click.command()
@click.option("--kills", default=250)
@click.option("--seed", default=1)
@click.option("--server-every", default=20, help="Every so many kills, the server is the one to die.")
def main(kills: int, seed: int, server_every: int) -> None:
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    click.echo(f"The state and the server's log are in {folder}", err=True)
    findings = run_chaos(folder, kills=kills, seed=seed, server_every=server_every)
    click.echo(json.dumps({**findings.figures, "faults": findings.faults}, indent=2))
    raise SystemExit(bool(findings.faults))


if __name__ == "__main__":
    main()
