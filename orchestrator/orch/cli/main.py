"""The entry point. Commands import what they need as they run, since every import delays a launch."""

import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from .status import run_guarded


def _leave(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


def tune_collector() -> None:
    gc.set_threshold(200_000)  # imports and large jobs make many objects and little garbage


def _dispatch() -> object:
    if sys.argv[1:2] == ["deepspeed"]:  # it has DeepSpeed's grammar, not Typer's
        from .deepspeed import run

        return run(sys.argv[2:])
    if sys.argv[1:2] in (["run"], ["torchrun"]):  # and these have torchrun's
        from .submit import torchrun

        return torchrun(sys.argv[1], sys.argv[2:])
    if len(sys.argv) == 4 and sys.argv[1] == "submit" and not any(word.startswith("-") for word in sys.argv):
        from .manner import Manner
        from .submit import SubmitFlags, submit  # with no flags to parse, Typer would only delay the launch

        return submit(SubmitFlags(sys.argv[2:]), Manner())
    from .commands import app

    # Typer builds the parser of every command that it knows, and only one is needed.
    wanted = [
        command for command in app.registered_commands if [getattr(command.callback, "__name__", "")] == sys.argv[1:2]
    ]
    app.registered_commands = wanted or app.registered_commands
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words and words[0] in ("submit", "rerun") else len(words)
    return app(words[:cut], prog_name="orch", obj=words[cut + 1 :])


def main() -> None:
    run_as_process(_dispatch)


def run_as_process(command: Callable[[], object]) -> NoReturn:
    for fd in (0, 1, 2):  # or a socket could take the place of a closed stdout
        try:
            os.fstat(fd)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _leave)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it came ignored, no child's status could be read
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a job's name may not fit the locale
    tune_collector()
    status = run_guarded(command)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(status)  # tearing the interpreter down would take longer than stopping the job did
