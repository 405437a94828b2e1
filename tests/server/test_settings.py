"""A bad setting stops start-up with one line that names it."""

import os
import sys
from pathlib import Path

import pytest

from crewledger.server import cli, service
from crewledger.server.settings import GivenSettings
from crewledger.server.settings.flags import shown_default

REQUIRED = {"REGISTRY": "crews:crews", "STATE_FILE": "state/runs.json", "BEARER_TOKEN": "token"}
FROM_FILE = {"BEARER_TOKEN": None, "BEARER_TOKEN_FILE": "token"}


@pytest.fixture
def start(tmp_path, monkeypatch, capsys):
    """Run a program up to the point where it would serve. Gives its settings, or else its refusal."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in [name for name in os.environ if name.startswith("AIP_CREWAI_")]:
        monkeypatch.delenv(name)

    def run(*flags, program=cli.sidecar, **variables):
        served = []
        monkeypatch.setattr(service, "serve_until_stopped", lambda settings, *_, **__: served.append(settings))
        monkeypatch.setattr(sys, "argv", ["program", *flags])
        for name, value in (REQUIRED | variables).items():
            if value is not None:
                monkeypatch.setenv(f"AIP_CREWAI_{name}", value)
        with pytest.raises(SystemExit) as ended:
            program()
        if served:
            return served[0]
        [line] = capsys.readouterr().err.splitlines()
        assert ended.value.code == 2
        return line

    return run


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, None) for name in REQUIRED),
        *(("PORT", value) for value in ("http", "65536", "8\n0")),
        *(("MAX_CONCURRENCY", value) for value in ("0", "1025", "1.5")),
        *(("BEARER_TOKEN", value) for value in (" ", "two words", "x" * 16_385)),
        *(("ALLOWED_OPERATIONS", value) for value in ("run,status", "dance", ",")),
        *(("STATE_FILE", value) for value in (".", f"{os.devnull}/state/runs.json", f"{os.devnull}/a\nb/runs.json")),
        *(("DRAIN_SECONDS", value) for value in ("-1", "nan")),
        ("STATE_DIR", "elsewhere"),
        ("TRAINING_DIR", f"{os.devnull}/training"),
        ("WORKERS", "0"),
        ("AUTO_RESUME", "perhaps"),
        ("BEARER_TOKEN_FILE", "and-a-token"),
        ("ALLOW_UNAUTHENTICATED", "1"),
        ("ALLOW_EPHEMERAL", "true"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_setting_is_named(start, name, value):
    assert f"AIP_CREWAI_{name}" in start(**{name: value})


@pytest.mark.parametrize(
    ("named", "settings"),
    [
        ("SECRET", {"URL": "https://hooks.example/private"}),
        ("SECRET", {"ALLOWED_HOSTS": "hooks.example"}),
        *(("SECRET", {"SECRET": value}) for value in ("whsec_", "private", "a private password that is not base64")),
        *(("URL", {"URL": value}) for value in ("hooks.example/private", "https://user:private@hooks.example")),
        *(("ALLOWED_HOSTS", {"ALLOWED_HOSTS": value}) for value in ("*", "https://hooks.example", "hooks.example:0")),
    ],
)
def test_a_bad_webhook_setting_is_named_and_no_secret_is_shown(start, named, settings):
    refusal = start(**{f"WEBHOOK_{name}": value for name, value in settings.items()})
    assert f"AIP_CREWAI_WEBHOOK_{named}" in refusal and "private" not in refusal


def test_training_needs_its_folder(start):
    assert "AIP_CREWAI_TRAINING_DIR" in start(ALLOWED_OPERATIONS="run, train")


def test_the_training_directory_is_made_for_its_owner_alone(start, tmp_path):
    assert start(TRAINING_DIR="new/training").training_dir.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("link", "symbolic link"),
        ("link/", "symbolic link"),
        ("770", "writable by others"),
        ("707", "writable by others"),
        ("file", "cannot make"),
        ("state", "of its own"),
        (".", "of its own"),
    ],
)
def test_an_unsafe_training_directory_is_refused(start, tmp_path, name, cause):
    for mode in ("700", "770", "707"):
        (tmp_path / mode).mkdir()
        (tmp_path / mode).chmod(int(mode, 8))
    (tmp_path / "link").symlink_to("700")
    (tmp_path / "file").touch()
    refusal = start(TRAINING_DIR=name)
    assert ("AIP_CREWAI_TRAINING_DIR" in refusal, cause in refusal) == (True, True), refusal


def test_a_tilde_is_the_home_folder_as_it_is_for_a_runtime(start, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    settings = start("--training-dir=~/training", STATE_FILE="~/state/runs.json")
    assert (settings.state_dir, settings.training_dir) == (home / "state", home / "training")


def test_the_sidecars_defaults(start):
    settings = start(MAX_EVENTS_PER_RUN="junk", CREWS_FILE="the host's")
    assert (settings.host, settings.port, settings.allowed_operations) == ("0.0.0.0", 8090, ("run",))
    assert (settings.max_concurrency, settings.workers, settings.auto_resume) == (4, 8, True)


def test_a_flag_wins_over_its_variable(start):
    settings = start("--port", "1", "--no-auto-resume", PORT="2", AUTO_RESUME="1")
    assert (settings.port, settings.auto_resume) == (1, False)


def test_serve_stays_on_loopback_and_keeps_the_token_that_it_made(start, tmp_path):
    first, again = (start("serve", program=cli.main, STATE_FILE=None, BEARER_TOKEN=None) for _ in range(2))
    file = tmp_path / ".crewledger" / "token"
    assert first.host == "127.0.0.1" and first.token == again.token == file.read_bytes().strip()
    assert file.stat().st_mode & 0o777 == 0o600 and first.token.decode() not in repr(first)


def test_on_loopback_the_token_and_the_state_can_be_done_without(start):
    allowed = {"ALLOW_UNAUTHENTICATED": "1", "ALLOW_EPHEMERAL": "true"}
    settings = start(HOST="127.0.0.1", STATE_FILE=None, BEARER_TOKEN=None, **allowed)
    assert (settings.token, settings.ephemeral, settings.state_dir.exists()) == (None, True, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_as_editors_save_it(start, tmp_path, encoding):
    (tmp_path / "token").touch(0o600)
    (tmp_path / "token").write_bytes("secret\r\n".encode(encoding))
    assert start(**FROM_FILE).token == b"secret"


@pytest.mark.parametrize("fault", ["absent", "readable", "link", "empty"])
def test_an_unsafe_token_file_is_refused(start, tmp_path, fault):
    if fault != "absent":
        file = tmp_path / ("target" if fault == "link" else "token")
        file.write_text("" if fault == "empty" else "secret")
        file.chmod(0o640 if fault == "readable" else 0o600)
    if fault == "link":
        (tmp_path / "token").symlink_to(file)
    assert "AIP_CREWAI_BEARER_TOKEN_FILE" in start(**FROM_FILE)


def test_a_command_reads_only_the_settings_that_it_uses(start):
    assert "no job is stored in" in start("inspect", "a", program=cli.main, PORT="http")
    assert "AIP_CREWAI_RETENTION_DAYS" in start("prune", program=cli.main, RETENTION_DAYS="inf")


def test_an_empty_variable_is_an_unset_one(start):
    assert start(PORT="", LOG_FORMAT="JSON").port == 8090


def test_a_token_may_hold_any_bytes(start):
    assert start(BEARER_TOKEN=os.fsdecode(b"caf\xe9")).token == b"caf\xe9"


def test_the_docs_list_every_setting_as_it_is_declared():
    page = (Path(__file__).parents[2] / "docs/reference/server.md").read_text()
    table = page.partition("| Setting | Default | Meaning |\n|---|---|---|\n")[2].partition("\n\n")[0]
    assert table.splitlines() == [
        f"| `{name.upper()}` | {shown_default(field.default)} | {field.description} |"
        for name, field in GivenSettings.model_fields.items()
    ]
