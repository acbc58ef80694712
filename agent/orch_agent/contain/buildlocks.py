"""The locks that ranks hold while torch builds an extension.

Such a lock is a file whose existence is all that counts. A rank that we stop leaves it behind, and the next attempt
would wait for it for ever.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from . import procs


class BuildLocks:
    def __init__(self) -> None:
        self._held: dict[str, int] = {}  # a descriptor for each, which keeps its inode from being used again

    def look(self, pids: Iterable[int]) -> None:
        """Before those processes are signalled. Only the holder keeps the file open, and only for reading."""
        for pid in pids:
            with suppress(OSError):
                for fd in os.listdir(f"/proc/{pid}/fd"):
                    with suppress(OSError, ValueError, IndexError):
                        path = os.readlink(f"/proc/{pid}/fd/{fd}")
                        if path.endswith("/lock") and path not in self._held and _is_baton(pid, fd):
                            self._held[path] = os.open(f"/proc/{pid}/fd/{fd}", os.O_PATH)

    def take(self) -> dict[str, int]:
        held, self._held = self._held, {}
        return held


def release(held: dict[str, int]) -> None:
    """Once their holders have ended. It may touch a shared filesystem."""
    for path, fd in held.items():
        with suppress(OSError):
            is_build = "torch_extensions" in path or os.path.exists(f"{os.path.dirname(path)}/build.ninja")
            if is_build and os.path.samestat(os.fstat(fd), os.lstat(path)):
                os.unlink(path)
        os.close(fd)


def _is_baton(pid: int, fd: str) -> bool:
    flags = int(procs.read_file(f"/proc/{pid}/fdinfo/{fd}").partition(b"flags:")[2].split()[0], 8)
    return flags & os.O_ACCMODE == os.O_RDONLY
