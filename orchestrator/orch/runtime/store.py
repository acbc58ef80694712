"""The job folders under $ORCH_HOME. Plain files, one writer each, because homes are often on NFS. See docs/store.md."""

import errno
import fcntl
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from orch.core.job import FINISHED
from orch.core.report import Report
from orch.model.text import InputError

FORMAT = 1
JOB_ID = re.compile(r"[0-9a-f]{12}")

_SETTING_UP = 60.0
_RESERVE = 128 << 10
_SHAPE: dict[str, Any] = {
    "id": str,
    "name": str,
    "state": str,
    "created": (int, float),
    "nodes": list,
    "attempts": int,
    "world_size": int,
}


class DamagedJob(Exception):
    pass


def write_private(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Replace a file whole or not at all."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(data)
        partial.replace(path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise


def take_lock(path: Path, wait: float = 0.2) -> int | None:
    """Held until the descriptor closes, so it says whether its owner lives. Readers hold it for an instant."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    deadline = time.monotonic() + wait
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() < deadline:
                time.sleep(0.005)
                continue
            os.close(fd)
            return None
        except OSError:
            pass  # a filesystem without locks
        return fd


def is_locked(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = path.name
        self._lock: int | None = None

    def logs(self, attempt: int) -> Path:
        return self.path / f"attempt-{attempt}"

    @property
    def is_new(self) -> bool:
        """Its submitter is still setting it up."""
        written = 0.0
        for path in (self.path, self.path / "snapshot"):
            with suppress(OSError):
                written = max(written, path.stat().st_mtime)
        return time.time() - written < _SETTING_UP

    def create(self) -> None:
        self.path.mkdir(mode=0o700, exist_ok=True)
        self.own()
        write_private(self.path / "reserve", bytes(_RESERVE))  # room for the state on a disk that fills up

    def own(self) -> bool:
        self._lock = take_lock(self.path / "lock")
        return self._lock is not None

    def disown(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def write(self, name: str, document: Any) -> None:
        write_private(self.path / f"{name}.json", json.dumps(document).encode())

    def read(self, name: str) -> Any:
        try:
            return json.loads((self.path / f"{name}.json").read_bytes())
        except (OSError, ValueError, RecursionError):
            return None

    def write_state(self, report: Report, resume: dict[str, Any] | None) -> None:
        reserve = self.path / "reserve"
        while True:
            try:
                self.write("state", {"format": FORMAT, "saved": time.time(), "report": report, "resume": resume})
                break
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not (left := reserve.stat().st_size):
                    raise
                os.truncate(reserve, max(left - 8192, 0))
        if report["state"] in FINISHED:
            reserve.unlink(missing_ok=True)
            (self.path / "launch.json").unlink(missing_ok=True)  # it holds the environment

    def read_state(self) -> dict[str, Any]:
        state = self.read("state")
        if isinstance(state, dict) and isinstance(state.get("format"), int) and state["format"] > FORMAT:
            raise DamagedJob(f"job {self.id} was stored by a newer orch; upgrade to read it")
        report = state.get("report") if isinstance(state, dict) else None
        if not isinstance(report, dict) or not all(isinstance(report.get(k), kind) for k, kind in _SHAPE.items()):
            raise DamagedJob(f"job {self.id} is damaged: {self.path}/state.json is unreadable; delete its folder")
        return dict(state)

    def report(self) -> Report:
        report: Report = self.read_state()["report"]
        if report["state"] in FINISHED or is_locked(self.path / "lock"):
            return report
        report = dict(self.read_state()["report"])  # it may have ended just now
        return report if report["state"] in FINISHED else report | {"state": "unknown"}

    def append_event(self, event: dict[str, Any]) -> None:
        with open(os.open(self.path / "events.jsonl", os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "r+b") as file:
            end = file.seek(0, os.SEEK_END)
            torn = end and os.pread(file.fileno(), 1, end - 1) != b"\n"
            file.write(b"\n" * bool(torn) + json.dumps(event).encode() + b"\n")

    def events(self, position: int = 0) -> tuple[list[dict[str, Any]], int]:
        """The events from a byte position on, and the next position. Torn lines are passed over."""
        try:
            with open(self.path / "events.jsonl", "rb") as file:
                file.seek(position)
                data = file.read()
        except OSError:
            return [], position
        events = []
        for line in data.split(b"\n")[:-1]:
            with suppress(ValueError):
                if isinstance(event := json.loads(line), dict) and isinstance(event.get("id"), int):
                    events.append(event)
        return events, position + data.rfind(b"\n") + 1

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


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
