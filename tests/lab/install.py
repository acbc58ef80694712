"""orch as users install it, in a virtual environment of its own."""

import subprocess
import sys


def install(venv, *requirements):
    """Returns the environment in which `orch` is that one."""
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-compile", *requirements]
    for argv in ([sys.executable, "-m", "venv", "--without-pip", venv], pip):
        done = subprocess.run(argv, capture_output=True, text=True, cwd=venv.parent)
        assert done.returncode == 0, done.stderr[-3000:]
    return {"PATH": f"{venv}/bin:/usr/bin:/bin"}
