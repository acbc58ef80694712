"""What Python's frames say about a rank: where it is, and whether a thread is waiting for its peers."""

from __future__ import annotations

import _thread
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_STANDARD = os.path.dirname(os.__file__) + "/"
_C10D = "torch/distributed/distributed_c10d.py"
_COLLECTIVES = ("all_", "_all_", "barrier", "broadcast", "reduce", "_reduce_scatter", "gather", "scatter")
_POINT_TO_POINT = ("send", "recv", "monitored_barrier")  # Gloo's recorder does not see these
_JOINING = ("init_process_group", "new_group", "_new_process_group_helper")
_SYNCING = (
    "torch/autograd/graph.py",
    "torch/autograd/__init__.py",
    "torch/nn/parallel/distributed.py",
    "torch/distributed/utils.py",
)
_ENTRY = ("<module>", "_run_module_as_main")

# Threads that run only such code never issue a collective. Any other thread might, and that forbids a kill.
_HARMLESS_STANDARD = (
    "threading.py",
    "queue.py",
    "selectors.py",
    "socket",
    "ssl.py",
    "multiprocessing/",
    "concurrent/",
    "logging/",
    "http/",
    "subprocess.py",
)
_HARMLESS_PACKAGES = (
    "tqdm/", "rich/", "wandb/", "tensorboard/", "tensorboardX/", "mlflow/", "sentry_sdk/", "torch/utils/data/",
    "torch/_inductor/", "torch/multiprocessing/",
)  # fmt: skip


def _chain(frame: FrameType | None) -> list[FrameType]:
    """Outermost first."""
    found = []
    while frame is not None:
        found.append(frame)
        frame = frame.f_back
    return found[::-1]


def _is_library(path: str) -> bool:
    return path.startswith((_STANDARD, "<frozen")) or "-packages/" in path


def stack(frame: FrameType | None) -> list[Any]:
    """[file, line, function, is the user's own code] for the innermost frames, outermost first."""
    return [
        [f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name, not _is_library(f.f_code.co_filename)]
        for f in _chain(frame)[-80:]
    ]


def threads() -> dict[int, FrameType]:
    found = sys._current_frames()
    found.pop(_thread.get_ident(), None)
    return found


def activity(frame: FrameType | None, idle: bool) -> str:
    """ "collective", "p2p", "joining", "sync" (backward, DDP or a wait(), using no CPU), "exiting" or ""."""
    if frame is None:
        return "exiting"
    path, name = frame.f_code.co_filename, frame.f_code.co_name
    if path.endswith(_C10D) and name in _POINT_TO_POINT:
        return "p2p"
    if path.endswith(_C10D) and name.startswith(_COLLECTIVES):
        return "collective"
    chain = _chain(frame)
    if any(f.f_code.co_name in _JOINING and f.f_code.co_filename.endswith(_C10D) for f in chain[-8:]):
        return "joining"
    if chain[0].f_code.co_name not in _ENTRY:
        return "exiting"
    return "sync" if idle and (path.endswith(_SYNCING) or _calls_wait(frame)) else ""


def _calls_wait(frame: FrameType) -> bool:
    """Whether the running instruction is the call in `x.wait()`. Source text cannot tell."""
    if "wait" not in frame.f_code.co_names:
        return False
    import dis

    done = [i for i in dis.get_instructions(frame.f_code) if i.offset <= frame.f_lasti]
    calls = 0
    while done and done[-1].opname in ("CALL", "PRECALL", "CALL_METHOD") and not done[-1].arg:
        done.pop()
        calls += 1
    return bool(calls and done and done[-1].opname in ("LOAD_METHOD", "LOAD_ATTR") and done[-1].argval == "wait")


def is_harmless(frame: FrameType) -> bool:
    for outer in _chain(frame):
        path = outer.f_code.co_filename
        if "-packages/" in path:
            if not path.rpartition("-packages/")[2].startswith(_HARMLESS_PACKAGES):
                return False
        elif not path.startswith(_STANDARD) or not path[len(_STANDARD) :].startswith(_HARMLESS_STANDARD):
            return False
        elif outer.f_code.co_name == "run" and "interval" in outer.f_code.co_names:
            return False  # a threading.Timer, which can call anything
    return True


def describe(main: int, doing: str) -> dict[str, Any]:
    running = threads()
    threading: Any = sys.modules.get("threading")
    names = {ident: thread.name for ident, thread in list(getattr(threading, "_active", {}).items())}
    first = running.pop(main, None)
    others = [[str(names.get(ident, "thread")), stack(frame)] for ident, frame in running.items()]
    return {
        "threads": [["MainThread", stack(first)], *others],
        "doing": doing or activity(first, idle=False),
        "lock": _build_lock(first),
    }


def _build_lock(frame: FrameType | None) -> list[Any]:
    """The path and age of the extension build lock that this thread waits for."""
    if frame is None or not frame.f_code.co_filename.endswith("torch/utils/file_baton.py"):
        return []
    try:
        path = str(frame.f_locals["self"].lock_file_path)
        return [path, time.time() - os.stat(path).st_mtime]
    except (KeyError, AttributeError, OSError):
        return []


def ended_script(error: BaseException, main: int | None) -> bool:
    """Debuggers, consoles and pytest also set sys.last_value, while the script carries on."""
    outermost = error.__traceback__.tb_frame if error.__traceback__ else None
    if outermost is not None and (outermost.f_code.co_name not in _ENTRY or outermost.f_back is not None):
        return False
    if main is None:
        return outermost is not None or isinstance(error, SyntaxError)
    return activity(sys._current_frames().get(main), idle=False) == "exiting"


def describe_error(error: BaseException) -> dict[str, str]:
    import traceback

    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    if len(text) > 200_000:
        text = text[:100_000] + "\n[...]\n" + text[-100_000:]
    kind = type(error)
    name = (
        kind.__qualname__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__qualname__}"
    )
    try:
        first = next(iter(str(error).strip().splitlines()), "")
    except Exception:
        first = ""
    return {"summary": f"{name}: {first[:400]}" if first else name, "traceback": text}
