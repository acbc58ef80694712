"""Python imports this at start-up from PYTHONPATH. It starts the probe, then steps aside for any other of its name."""

import os
import sys


def _start():  # type: () -> None
    folder = os.path.dirname(__file__)
    try:  # noqa: SIM105 (contextlib is not loaded yet)
        __import__("_orch_probe.startup").startup.install(folder)
    except Exception:
        pass
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    _start()
