"""A standby: the rank's own command, held before Python runs the script.

It makes the imports with which the script begins, and waits. If all is as it was when its turn comes, it returns, and
Python goes on to the script as in any start. So argv, `__main__` and pickling need no imitation.
"""

from __future__ import annotations

import marshal
import os
import sys
from importlib import invalidate_caches
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any, NoReturn

from . import frames
from .prelude import Prelude

if TYPE_CHECKING:
    from collections.abc import Iterator

    from .reporter import Reporter

# These differ between a standby and its rank as a matter of course. That matters only if an import has read one.
_MAY_DIFFER = (
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_", "LOCAL_SIZE", "CROSS_", "LOCAL_WORLD_SIZE", "GROUP_", "NODE_RANK",
    "ROLE_", "TORCHELASTIC_", "ORCH_", "GLOO_SOCKET_IFNAME", "SSH_", "XDG_SESSION_", "SLURM_", "SRUN_", "PMI", "SHLVL",
    "OLDPWD", "KRB5CCNAME",
)  # fmt: skip

# These libraries put off much of their own import until the first optimizer is made, which every training script does.
_PUT_OFF = {"torch": "_dynamo/__init__.py", "deepspeed": "runtime/zero/muon/muon_optimizer.py"}
_SETS_ANY = {"dotenv", "load_dotenv", "putenv", "environ.update", "environ[]"}


class _Unusable(BaseException):
    """Not an Exception, which the import that it interrupts might catch."""


def stand_by(reporter: Reporter) -> None:
    """Returns only if this process has become a rank."""
    fd, most, script, module = os.environ.pop("ORCH_STANDBY").split("\n")
    os.set_inheritable(int(fd), False)
    with open(int(fd), "r+b", buffering=0) as agent:

        def say(problem: str, usable_imports: int = 0) -> None:
            agent.write(f"{usable_imports} {problem}\n".encode(errors="replace"))

        imports = _Imports(script, module)
        try:
            imports.make(int(most))
            say("")
            with open(int(fd), "rb", closefd=False) as orders:
                order = orders.read(int.from_bytes(orders.read(4), "big"))
            imports.take_over(marshal.loads(order))
        except _Unusable as problem:
            say(*problem.args)
            os._exit(0)
        say("")
    _, rank, world = os.environ["ORCH_PROBE"].split()
    reporter.take_over(int(rank), int(world))


class _Imports:
    def __init__(self, script: str, module: str) -> None:
        self._program = script, module
        safe = getattr(sys.flags, "safe_path", False)
        self._first = [] if safe else [os.getcwd() if module else os.path.dirname(os.path.realpath(script))]
        self._environ: Any = os.environ
        self._started_with = dict(os.environ)
        self._read: set[bytes] = set()
        self._statements: list[str] = []
        self._late: set[str] = set()  # words that the user's code must not have, since imports were made ahead of it
        self._files: dict[str, object] = {}

    def make(self, most: int) -> None:
        sys.path[:0] = self._first
        prelude, before = Prelude(*self._program), set(sys.modules)
        self._statements, guard = prelude.statements, _Guard(prelude.own)
        variables = self._environ._data = _Variables(self._environ._data)
        sys.meta_path.insert(0, guard)
        for done, statement in enumerate(self._statements[:most]):
            self._import(statement, guard, done)
        if most > len(self._statements):
            early, variables.read = variables.read, set()
            for statement in _put_off():
                self._import(statement, guard, len(self._statements))
            self._late = {*map(os.fsdecode, variables.read - early), *_SETS_ANY} if variables.read else set()
            variables.read |= early
            if self._late & prelude.words():
                raise _Unusable("the script may set what torch reads later", len(self._statements))
        guard.remove()
        self._environ._data, self._read = dict(variables.items()), variables.read
        del sys.path[: len(self._first)]
        paths = [
            str(vars(sys.modules[name]).get("__file__")) for name in sys.modules.keys() - before if sys.modules[name]
        ]
        if not any("-packages/" in path for path in paths):
            where = f"{prelude.end} runs before its slow imports, and may set something that they read"
            raise _Unusable(where if prelude.end else "the script begins with no slow import")
        self._files = {path: _identity(path) for path in paths}

    def _import(self, statement: str, guard: _Guard, usable: int) -> None:
        try:
            exec(statement, {"__name__": "__main__"})
        except BaseException as error:
            guard.problem = guard.problem or f"fails with {type(error).__name__}"
        if not guard.problem and sys.path[: len(self._first)] != self._first:
            guard.problem = "puts a folder first in sys.path"
        if guard.problem:
            raise _Unusable(f"`{statement[:60]}` {guard.problem}", usable)

    def take_over(self, variables: dict[str, str]) -> None:
        changed = {
            name for name in {*variables, *self._started_with} if variables.get(name) != self._started_with.get(name)
        }
        changed.discard("ORCH_PROBE_PARENT")
        for name in sorted(changed - {"_"}):
            if os.fsencode(name) in self._read or not name.startswith(_MAY_DIFFER):
                raise _Unusable(f"{name} has changed since the standby made its imports")
        invalidate_caches()
        sys.path[:0] = self._first
        prelude = Prelude(*self._program)
        if prelude.statements != self._statements or (self._late and self._late & prelude.words()):
            raise _Unusable("the script's imports have changed")
        del sys.path[: len(self._first)]
        for path, identity in self._files.items():
            if _identity(path) != identity:
                raise _Unusable(f"{path} has changed")
        for name in changed:
            if os.environ.get(name) == self._started_with.get(name):  # or an import has set it, as it would have anyway
                os.environ.update({name: variables[name]}) if name in variables else os.environ.pop(name)


def _put_off() -> Iterator[str]:
    for package, file in _PUT_OFF.items():
        folders = getattr(sys.modules.get(package), "__path__", ())
        if any(os.path.exists(os.path.join(folder, file)) for folder in folders):
            yield f"import {package}.{file.partition('.')[0].replace('/__init__', '').replace('/', '.')}"


def _identity(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


class _Variables(dict):  # type: ignore[type-arg]
    """The store behind os.environ, noting the names that are asked for. A copy of them all does not count."""

    def __init__(self, variables: dict[bytes, bytes]) -> None:
        super().__init__(variables)
        self.read: set[bytes] = set()
        self._sweep: list[bytes] = []

    def __iter__(self) -> Iterator[bytes]:
        self._sweep = list(self.keys())[::-1]
        return super().__iter__()

    def __getitem__(self, name: bytes) -> Any:
        if self._sweep[-1:] == [name]:
            self._sweep.pop()
        else:
            self.read.add(name)
        return super().__getitem__(name)


class _Guard:
    """A finder that finds nothing. It keeps the imports from running the user's code, and from starting CUDA."""

    def __init__(self, own: str) -> None:
        self.problem = ""
        self._own = own
        self._cuda: tuple[Any, Any] | None = None

    def find_spec(self, name: str, path: Any = None, target: object = None) -> None:
        native = sys.modules.get("torch._C")
        if name == "torch.cuda" and hasattr(native, "_cuda_init"):
            self._cuda = native, vars(native)["_cuda_init"]
            vars(native)["_cuda_init"] = lambda: self._refuse("starts CUDA")
        if path is None and name not in sys.builtin_module_names:
            spec = PathFinder.find_spec(name)
            if spec and spec.origin and (name == self._own or not frames.is_library(spec.origin)):
                self._refuse(f"would run your own {os.path.basename(spec.origin)}")

    def remove(self) -> None:
        sys.meta_path.remove(self)
        if self._cuda:
            vars(self._cuda[0])["_cuda_init"] = self._cuda[1]

    def _refuse(self, problem: str) -> NoReturn:
        self.problem = self.problem or problem
        raise _Unusable(problem)
