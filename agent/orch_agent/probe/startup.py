"""Starting the probe in the processes that need it."""

from __future__ import annotations

import os
import sys

from .reporter import Reporter, signals

_RECORDED_CALLS = "2000"  # the default of the versions that record by themselves


def install(folder: str) -> None:
    if _in_subinterpreter():
        return  # it cannot be closed while it has a thread
    name, rank, world = os.environ["ORCH_PROBE"].split()
    outermost = os.environ.setdefault("ORCH_PROBE_PARENT", str(os.getpid())) == str(os.getpid())
    reporter = Reporter(folder, name, int(rank), int(world))
    if outermost:
        reporter.connect()
        reporter.start()
    sys.meta_path.insert(0, _OnImport(reporter))


def _in_subinterpreter() -> bool:
    """Only the main interpreter may set a handler, and the kernel refuses one for KILL, so this changes nothing."""
    try:
        signals.signal(signals.SIGKILL, signals.SIG_DFL)
    except ValueError:
        return True
    except OSError:
        pass
    return False


class _OnImport:
    """A finder that finds nothing. It acts just before torch.distributed is imported."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch.distributed":
            try:
                _turn_recorder_on()
                # A Python child of a rank is usually a helper, so only one that might join the group is watched.
                self._reporter.start()
            except Exception:
                return


def _turn_recorder_on() -> None:
    """It is off by default up to torch 2.10. From 2.8 the older variable makes torch print a warning."""
    if "TORCH_FR_BUFFER_SIZE" in os.environ or "TORCH_NCCL_TRACE_BUFFER_SIZE" in os.environ:
        return
    version = [int(part) for part in sys.modules["torch.version"].__version__.split(".")[:2]]
    if version <= [2, 10]:
        os.putenv("TORCH_FR_BUFFER_SIZE" if version >= [2, 8] else "TORCH_NCCL_TRACE_BUFFER_SIZE", _RECORDED_CALLS)
