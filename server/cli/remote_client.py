"""The client of a running server, for `--url`."""

from __future__ import annotations

import ssl
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import quote

import click
import httpx
from click.core import ParameterSource

from crewledger.server.settings.startup import is_loopback

if TYPE_CHECKING:
    from crewledger.server.cli.client import Document

_LARGEST_PAGE = 1000
_POLL_SECONDS = 0.2


class ServerRefusal(click.ClickException):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def checked_url(text: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        url = httpx.URL(text.strip())
        if url.scheme == "http" and url.host and not is_loopback(url.host):
            raise click.UsageError(f"--url would send the token to {url.host} unencrypted; use https://")
        if url.scheme in ("http", "https") and url.host and not url.userinfo:
            return url
    raise click.UsageError("--url is the server's address, such as http://127.0.0.1:8090")


class RemoteClient:
    def __init__(self, url: httpx.URL, token: bytes | None) -> None:
        self._url = url
        self._http = httpx.Client(
            base_url=url,
            headers={b"Authorization": b"Bearer " + token} if token else {},
            # Erasing and backing up take as long as the store is large.
            timeout=httpx.Timeout(600, connect=10),
            # Loading the certificates would take as long as the rest of a command.
            verify=ssl.create_default_context() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            trust_env=not is_loopback(url.host),
        )
        click.get_current_context().call_on_close(self._http.close)

    def health(self) -> Document:
        return self._get("health")

    def inspect(self, job_id: str) -> Document:
        return self._get(f"{self._job_path(job_id)}/inspection")

    def list_jobs(self, **filters: Any) -> Document:
        return self._pages("jobs", **filters)

    def list_receipts(self, **filters: Any) -> Document:
        return self._pages("receipts", **filters)

    def receipt(self, receipt_id: str) -> Document:
        return self._get(f"receipts/{_segment(receipt_id)}")

    def resolve(
        self, receipt_id: str, outcome: Literal["applied", "not_applied"], result: Any, note: str | None
    ) -> Document:
        return self._post(f"receipts/{_segment(receipt_id)}/resolve", outcome=outcome, result=result, note=note)

    def cancel(self, job_id: str, reason: str | None) -> Document:
        job = self._job(job_id)
        path = f"jobs/{_segment(job['action_id'])}/cancel"
        return self._post(path, action_id=job["action_id"], crew_id=job["crew_id"], reason=reason)

    def erase(self, job_id: str) -> Document:
        try:
            path = self._job_path(job_id)
        except ServerRefusal:
            # An archived job is unknown to a reader, but its receipts can still be erased.
            path = f"jobs/{_segment(job_id)}"
        return self._post(f"{path}/erase")

    def prune(self, days: float) -> Document:
        # This shell's default must not cut short what the server is set to keep.
        typed = click.get_current_context().get_parameter_source("retention_days") is ParameterSource.COMMANDLINE
        return self._post("prune", retention_days=days if typed else None)

    def back_up(self, destination: Path) -> Document:
        from crewledger.flows.service.maintenance.backup import filling, read_archive

        with filling(destination) as scratch, tempfile.TemporaryFile(dir=scratch) as download:
            with self._request("POST", "backup") as response:
                download.writelines(response.iter_bytes())
            download.seek(0)
            try:
                backup = read_archive(download, scratch)
            except (tarfile.TarError, KeyError, ValueError):
                raise click.ClickException(f"what {self._url} sent is not a whole backup") from None
        return backup.model_dump(mode="json")

    def approvals(self, **filters: Any) -> Document:
        return self._get("approvals", **filters)

    def approval(self, approval_id: str) -> Document:
        return self._get(f"approvals/{_segment(approval_id)}")

    def decide(
        self, approval_id: str, verdict: str, payload_hash: str, note: str | None, approver: str | None
    ) -> Document:
        if approver is not None and approver != (name := self._get("whoami")["name"]):
            raise click.UsageError(f"with --url the token says who decides, and this one is {name!r}")
        verb = "approve" if verdict == "approved" else "reject"
        return self._post(f"approvals/{_segment(approval_id)}/{verb}", payload_hash=payload_hash, note=note)

    def set_paused(self, crew_id: str | None, *, paused: bool) -> Document:
        return self._post("pause" if paused else "unpause", crew_id=crew_id)

    def audit(self, **filters: Any) -> Document:
        return self._get("audit", **filters)

    def feedback(self, job_id: str, request_id: str | None, feedback: str) -> Document:
        from crewledger.flows.service.feedback import only_question

        job = self._job(job_id)
        request_id = only_question(job) if request_id is None else request_id
        return self._post(f"jobs/{_segment(job['action_id'])}/feedback", request_id=request_id, feedback=feedback)

    def go_on(self, how: Literal["resume", "fork"], job_id: str, **body: Any) -> Document:
        """Have the server resume or fork a job, and inspect the outcome once it ends, waits or is held by a pause."""
        job = self._post(f"{self._job_path(job_id)}/{how}", **body)
        path = f"jobs/{_segment(job['action_id'])}"
        while job["phase"] in ("executing", "cancelling") or (job["phase"] == "queued" and not self._is_paused(job)):
            time.sleep(_POLL_SECONDS)
            job = self._get(path)
        if "operator" in self._get("whoami")["roles"]:
            return self._get(f"{path}/inspection")
        return job | {"interrupted": False, "state": None, "timeline": [], "receipts": []}

    def _is_paused(self, job: Document) -> bool:
        return any(pause["crew_id"] in (None, job["crew_id"]) for pause in self._get("pauses")["pauses"])

    def _job(self, job_id: str) -> Document:
        """The job with this action id or state id."""
        try:
            return self._get(f"jobs/{_segment(job_id)}")
        except ServerRefusal as refusal:
            if refusal.status == 404:
                with suppress(ServerRefusal):
                    return self._get(f"flows/{_segment(job_id)}")
            raise

    def _job_path(self, job_id: str) -> str:
        return f"jobs/{_segment(self._job(job_id)['action_id'])}"

    def _pages(self, name: str, *, cursor: str | None, limit: int, **filters: Any) -> Document:
        items: list[Document] = []
        while len(items) < limit:
            page = self._get(name, cursor=cursor, limit=min(limit - len(items), _LARGEST_PAGE), **filters)
            items += page[name]
            if not (cursor := page["next_cursor"]):
                break
        return {name: items, "next_cursor": cursor}

    def _get(self, path: str, /, **query: Any) -> Document:
        return self._document("GET", path, params={name: value for name, value in query.items() if value is not None})

    def _post(self, path: str, /, **body: Any) -> Document:
        return self._document("POST", path, json=body)

    def _document(self, method: str, path: str, **options: Any) -> Document:
        with self._request(method, path, **options) as response:
            return self._parsed(response)

    @contextmanager
    def _request(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    raise ServerRefusal(response.status_code, _explained(response, self._parsed(response)))
                yield response
        except httpx.HTTPError as error:
            raise click.ClickException(f"no answer from {self._url}: {str(error) or type(error).__name__}") from None
        except (httpx.InvalidURL, ValueError) as error:
            raise click.UsageError(f"an argument cannot be sent: {error}") from None

    def _parsed(self, response: httpx.Response) -> Document:
        response.read()
        with suppress(ValueError, TypeError):
            return dict(response.json())
        raise click.ClickException(f"{self._url} answered {response.status_code}, and not as crewledger would")


def _explained(response: httpx.Response, body: Document) -> str:
    detail = body.get("detail") or f"the server answered {response.status_code}"
    if isinstance(detail, list):
        return "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in detail)
    return f"{detail}; give one with --token-file" if response.status_code == 401 else str(detail)


def _segment(value: str) -> str:
    if not value.strip():
        raise click.UsageError("an id cannot be blank")
    # A bare dot would be read as a folder.
    return quote(value.strip(), safe="").replace(".", "%2E")
