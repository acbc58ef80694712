"""$ORCH_HOME. Plain files, one writer each, because homes are often on NFS. See docs/store.md."""

import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from orch.model.text import InputError

from .files import FORMAT, write_private
from .folder import JOB_ID, JobFolder


class Home:
    def __init__(self, path: Path | None = None) -> None:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        self.path = (path or Path(os.environ.get("ORCH_HOME") or f"{state}/orch")).absolute()
        self.jobs = self.path / "jobs"

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.jobs.mkdir(mode=0o700, exist_ok=True)

    def job(self, job_id: str) -> JobFolder:
        return JobFolder(self.jobs / job_id)

    def job_ids(self) -> list[str]:
        try:
            return [name for name in os.listdir(self.jobs) if JOB_ID.fullmatch(name)]
        except OSError:
            return []

    def token(self, role: str) -> str:
        """The control, read or agent token, made on first use."""
        if given := os.environ.get("ORCH_TOKEN" if role == "control" else f"ORCH_{role.upper()}_TOKEN"):
            return given
        path = self.path / f"{role}-token"
        try:
            if not path.exists():
                self.create()
                draft = path.with_suffix(f".{os.getpid()}")
                write_private(draft, secrets.token_urlsafe(24).encode())
                with suppress(FileExistsError):
                    os.link(draft, path)  # of two at once, one wins
                draft.unlink()
            return path.read_text().strip()
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}; set ORCH_HOME to a folder that you can write") from None

    def hosts(self, kind: str) -> dict[str, dict[str, Any]]:
        """What is remembered of hosts, as "bad-nodes" or "agents"."""
        return dict(self._host_records(kind))

    def remember(self, kind: str, host: str, **facts: object) -> None:
        with suppress(OSError):
            (self.path / kind).mkdir(mode=0o700, exist_ok=True)
            record = {"format": FORMAT, "since": time.time(), **facts}
            write_private(self.path / kind / f"{quote(host, safe='')}.json", json.dumps(record).encode())

    def forget(self, kind: str, host: str) -> None:
        (self.path / kind / f"{quote(host, safe='')}.json").unlink(missing_ok=True)

    def _host_records(self, kind: str) -> Iterator[tuple[str, dict[str, Any]]]:
        for path in sorted((self.path / kind).glob("*.json")):
            with suppress(OSError, ValueError, TypeError):
                yield unquote(path.stem), dict(json.loads(path.read_bytes()))
