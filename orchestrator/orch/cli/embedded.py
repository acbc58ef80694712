"""The process in which `orch.run` has its job coordinated: `python -m orch.cli.embedded IN OUT`.

A coordinator forks, handles signals and runs an event loop. None of that can be asked of a notebook or a thread.
"""

import json
import os
import pickle
import sys

from orch.model.text import InputError

from . import foreground
from .main import run_as_process
from .manner import Manner


def _coordinate() -> int:
    """It reads the job from one descriptor, and writes its report or a refusal to the other."""
    with open(int(sys.argv[1]), "rb") as source:
        launch, notes, settings = pickle.load(source)
    try:
        return foreground.run(launch, notes, Manner(report=f"/dev/fd/{sys.argv[2]}", **settings))
    except InputError as error:
        os.write(int(sys.argv[2]), json.dumps({"refused": str(error)}).encode())
        return 0


if __name__ == "__main__":
    run_as_process(_coordinate)
