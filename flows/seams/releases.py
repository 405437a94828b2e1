"""Which releases of CrewAI are known to work, and the probe's verdict on any other."""

from __future__ import annotations

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import platformdirs
import portalocker

from crewledger.flows.model.errors import UnsupportedCrewAI
from crewledger.flows.seams.catalog import SEAMS

#: The releases that CI runs on: the oldest supported, the one in requirements.lock, and the newest.
TESTED = ("1.15.30", "1.15.44", "1.15.56")
ADVICE = f"upgrade crewledger, or install crewai=={TESTED[-1]}"
#: Set to "off", it leaves out the speed seams.
SPEED_VARIABLE = "CREWLEDGER_SPEED_SEAMS"

#: Set in the probe's own process, which must not start another.
probing = False

_PROBE = (
    "import sys; sys.path[:] = sys.argv[2:]; from crewledger.flows.testing.release_probe import main; main(sys.argv[1])"
)
_PROBE_SECONDS = 300


@cache
def installed() -> str:
    return version("crewai")


def number() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", installed())[:3]))


def ruled_out() -> dict[str, str]:
    """The seams whose names may fit this release and whose behaviour does not, each with the reason."""
    if probing or installed() in TESTED:
        return {}
    path = _verdict_path()
    with ExitStack() as held:
        # With no folder to write to, each process probes for itself.
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            portalocker.lock(held.enter_context(path.with_suffix(".lock").open("a")), portalocker.LOCK_EX)
        try:
            verdict = json.loads(path.read_bytes())
        except (OSError, ValueError):
            verdict = _decide()
            with suppress(OSError):
                path.write_text(json.dumps(verdict))
    if verdict["failure"]:
        raise UnsupportedCrewAI(
            f"CrewAI {installed()} failed the test of recording and replaying a job ({verdict['failure']}); "
            f"{ADVICE}, or delete {path} to test it again"
        )
    return dict(verdict["off"])


def _verdict_path() -> Path:
    """A verdict holds for one release, one Python environment and one edition of the seams."""
    digest = hashlib.sha256(f"{sys.prefix} {sys.version} {version('pydantic')}".encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return platformdirs.user_cache_path("crewledger") / f"crewai-{installed()}-{digest.hexdigest()[:16]}.json"


def _decide() -> Any:
    verdict = _probe("on")
    if verdict["failure"] and not (without_speed := _probe("off"))["failure"]:
        without_speed["off"] |= {name: verdict["failure"] for name in SEAMS if name.startswith("speed.")}
        return without_speed
    return verdict


def _probe(speed: str) -> Any:
    """Runs in another process, where the user's hooks and listeners cannot see its jobs."""
    with tempfile.TemporaryDirectory(prefix="crewledger-probe-") as folder:
        verdict = Path(folder, "verdict.json")
        # The probe's jobs send no traces or telemetry, whatever the operator has turned on for real ones.
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("CREWAI_", "OTEL_"))}
        path = [os.path.abspath(entry) if os.path.exists(entry) else entry for entry in sys.path if entry]
        try:
            subprocess.run(
                [sys.executable, "-c", _PROBE, str(verdict), *path],
                cwd=folder,
                env=environment | {"CREWAI_STORAGE_DIR": folder, SPEED_VARIABLE: speed},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PROBE_SECONDS,
                check=True,
            )
        except subprocess.SubprocessError as error:
            last_words = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip().splitlines()[-1:]
            raise UnsupportedCrewAI(
                f"the test of CrewAI {installed()} did not finish ({''.join(last_words) or type(error).__name__}); "
                f"try again, {ADVICE}"
            ) from None
        return json.loads(verdict.read_bytes())
