"""Locks."""

import fcntl
import os
import time
from pathlib import Path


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
