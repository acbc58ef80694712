"""A node's standbys: starting them, and turning them into ranks. `probe/standby.py` is what runs in each."""

from __future__ import annotations

import marshal
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ..contain import procs
from ..loop import Loop
from ..observe.ranks import Spawned
from ..protocol.messages import STANDBY_WAIT, Message, Standing

Spawn = Callable[[dict[str, str], tuple[int, ...]], Spawned]  # starts the rank's command, with more variables and files

_EACH, _SPARE, _SHORT = 1 << 30, 0.1, 0.04  # the memory that a standby may take, and the shares that must stay free
_ALL = 1 << 20
_ANSWER = 20.0  # seconds for a standby that is ready to look at the files that it imported


class _Standby:
    def __init__(self, argv: list[str], spawn: Spawn, program: str, imports: int) -> None:
        """`program` is two lines: a script, or a module."""
        self.argv, self.spawn, self.program, self.imports = argv, spawn, program, imports
        self.answers: list[str] = []  # one when its imports are made, and one when it is called; empty for success
        self.answered = threading.Semaphore(0)
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.spawned = spawn({"ORCH_STANDBY": f"{theirs.fileno()}\n{imports}\n{program}"}, (theirs.fileno(),))
        self.lives = True
        _set_priority(self.spawned.pid, os.SCHED_IDLE if _may_leave_idle() else os.SCHED_BATCH, b"1000")

    def end(self) -> None:
        if self.lives:  # its socket is open, so the pid is still its own
            procs.send(-self.spawned.pid, signal.SIGKILL)
        while self.spawned.pipes:
            os.close(self.spawned.pipes.popitem()[1])


class Standbys:
    def __init__(self, loop: Loop, state: Callable[[Message], None]) -> None:
        self.cold = ""  # why one could not be used
        self.used = 0
        self._loop = loop
        self._state = state
        self._waiting: dict[int, _Standby] = {}  # by local rank
        self._called = False
        self._turn = threading.Lock()

    def admit(self, ranks: int) -> None:
        free, total = _memory()
        if free < ranks * _EACH + total * _SPARE:
            self.cold = f"memory is short: {free / 1e9:.1f} GB is free"

    def add(self, local: int, argv: list[str], spawn: Spawn, program: str, imports: int = _ALL) -> None:
        """On a thread that stays."""
        with self._turn:
            if not self.cold and not self._called:
                standby = self._waiting[local] = _Standby(argv, spawn, program, imports)
                self._loop.call(lambda: self._loop.watch(standby.socket.fileno(), lambda: self._hear(local, standby)))

    def watch_memory(self) -> None:
        free, total = _memory() if self._waiting and not self._called else (1, 0)
        if free < total * _SHORT:
            self._give_up("memory ran short")

    def call(self, local: int, argv: list[str], env: dict[str, str]) -> Spawned | None:
        """On a worker thread. Nothing if the rank has to start cold."""
        with self._turn:
            self._called, standby = True, self._waiting.pop(local, None)
        if standby is None:
            return None
        problem = "the command has changed" if argv != standby.argv else self._take_over(standby, env)
        if problem:
            self.cold = self.cold or problem
            self._loop.call(standby.end)
            return None
        self.used += 1
        return standby.spawned

    def dismiss(self) -> None:
        while self._waiting:
            self._waiting.popitem()[1].end()

    def _take_over(self, standby: _Standby, env: dict[str, str]) -> str:
        if standby.lives:
            procs.send(standby.spawned.pid, signal.SIGCONT)
            _set_priority(standby.spawned.pid, os.SCHED_OTHER, procs.read_file("/proc/self/oom_score_adj"))
        order = marshal.dumps(env, 2)
        with suppress(OSError):
            standby.socket.sendall(len(order).to_bytes(4, "big") + order)
        deadline = time.monotonic() + (_ANSWER if standby.answers else STANDBY_WAIT)
        while len(standby.answers) < 2 and not any(standby.answers):
            if not standby.answered.acquire(timeout=max(deadline - time.monotonic(), 0)):
                return "a standby did not answer"
        problem = next(filter(None, standby.answers[:2]), "")
        if not problem:  # again, for the threads that it has started meanwhile
            _set_priority(standby.spawned.pid, os.SCHED_OTHER, b"")
        return problem

    def _hear(self, local: int, standby: _Standby) -> None:
        data = b""
        with suppress(ConnectionError):
            data = standby.socket.recv(1 << 16)
        if not data:
            standby.lives = False
            self._loop.forget(standby.socket.fileno())
        for line in data.decode(errors="replace").splitlines() or ["0 a standby has died"]:
            usable, _, problem = line.partition(" ")
            standby.answers.append(problem)
            standby.answered.release()
            if self._waiting.get(local) is not standby or self._called:
                continue
            if problem and int(usable) and standby.imports == _ALL:
                self._retry(local, standby, int(usable))
            elif problem:
                self._give_up(problem)
            elif all(other.answers == [""] for other in self._waiting.values()):
                self._state(Standing("ready"))

    def _retry(self, local: int, failed: _Standby, imports: int) -> None:
        """With only the imports before the one that could not be made early."""
        self._waiting.pop(local).end()

        def start() -> None:
            with suppress(OSError):
                self.add(local, failed.argv, failed.spawn, failed.program, imports)

        self._loop.in_thread(start, stay=True)

    def _give_up(self, problem: str) -> None:
        self.cold = problem
        self.dismiss()
        self._state(Standing("unusable", problem))


def _set_priority(pid: int, policy: int, oom_score: bytes) -> None:
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                os.sched_setscheduler(int(thread), policy, os.sched_param(0))
        with open(f"/proc/{pid}/oom_score_adj", "wb") as file:
            file.write(oom_score)


def _may_leave_idle() -> bool:
    """An ordinary user may lower a priority but not raise it again, and a rank must not stay low."""
    allowed = []

    def attempt() -> None:
        with suppress(OSError):
            for policy in (os.SCHED_IDLE, os.SCHED_OTHER):
                os.sched_setscheduler(0, policy, os.sched_param(0))
            allowed.append(True)

    thread = threading.Thread(target=attempt)
    thread.start()
    thread.join()
    return bool(allowed)


def _memory() -> tuple[int, int]:
    """What is free and what there is: on the node, or in whichever of our cgroups has less room."""
    node = dict(line.split()[:2] for line in procs.read_file("/proc/meminfo").splitlines())
    found = [(int(node.get(b"MemAvailable:", 0)) << 10, int(node.get(b"MemTotal:", 0)) << 10)]
    path = procs.read_file("/proc/self/cgroup").decode(errors="replace").partition("0::")[2].strip().rstrip("/")
    for depth in range(path.count("/") + 1):
        folder = "/sys/fs/cgroup" + "/".join(path.split("/")[: depth + 1])
        if (limit := procs.read_file(f"{folder}/memory.max").strip()).isdigit():
            used = dict(line.split() for line in procs.read_file(f"{folder}/memory.stat").splitlines())
            found.append((int(limit) - int(used.get(b"anon", 0)) - int(used.get(b"shmem", 0)), int(limit)))
    return min(found)
