"""Ordinary scripts give the same status, output and files with the probe as without it."""

import os
import re
import shutil
import textwrap

import pytest

from lab.marks import thorough

# Each outlasts a few of the probe's looks.
SCRIPTS = {
    "descriptors": """
        time.sleep(0.4)
        os.closerange(3, 65536)
        files = [open(f"f{n}", "w") for n in range(4)]
        mine = os.open("high", os.O_WRONLY | os.O_CREAT)
        for number in range(1015, 1024): os.dup2(mine, number)
        time.sleep(1.5)
        for file in files: file.write(file.name); file.flush()
        for number in range(1015, 1024): os.write(number, b"x")
    """,
    "checkpoint-after-crash": """
        def save():
            for letter in "whole": time.sleep(0.8); open("checkpoint", "a").write(letter)
        threading.Thread(target=save).start()
        raise ValueError("NaN")
    """,
    "garbage-and-threads": """
        from concurrent.futures import ThreadPoolExecutor
        class Client:
            def __init__(self): self.me, self.local = self, threading.local(); self.local.n = 1
        def load(_): Client(); time.sleep(0.001)
        gc.set_threshold(1)
        end = time.time() + 3
        with ThreadPoolExecutor(16) as pool:
            while time.time() < end: list(pool.map(load, range(16))); assert gc.isenabled()
    """,
    "collector-off": "gc.disable(); time.sleep(1); print(gc.isenabled())",
    "subinterpreter": """
        try: import _interpreters as interpreters
        except ImportError: import _xxsubinterpreters as interpreters
        other = interpreters.create()
        interpreters.run_string(other, "print('inside', flush=True)")
        time.sleep(1)
        interpreters.destroy(other)
    """,
    "exits": """
        import pickle
        for arguments in [(), (None,), (3,), ("text",), ((1, 2),)]:
            try: sys.exit(*arguments)
            except SystemExit as error:
                print(error.args, error.code); error.code = 9; print(error.code)
        class Holder: leave = sys.exit
        print(sys.exit, sys.exit.__name__, pickle.loads(pickle.dumps(sys.exit)) is sys.exit)
        Holder().leave("goodbye")
    """,
    "exit-in-a-thread": "threading.Thread(target=sys.exit, args=[3]).start(); time.sleep(3)",
    "objects-end-on-time": """
        class Noisy:
            def __del__(self): print("freed", threading.current_thread().name)
        def work():
            thing = Noisy()
            try: raise KeyError(1)
            except KeyError: time.sleep(1.5)
            del thing
            print("after")
        work()
    """,
    "slow-handler": "try: 1 / 0\nexcept ZeroDivisionError: time.sleep(4)\nprint('recovered')",
    "finally": "try: 1 / 0\nfinally:\n    time.sleep(1.5); open('saved', 'w').write('yes')",
    "fork": """
        import multiprocessing, warnings
        warnings.simplefilter("error", append=True)
        time.sleep(0.5)
        if not (child := os.fork()): time.sleep(0.5); sys.exit(4)
        print(os.waitpid(child, 0)[1])
        with multiprocessing.get_context("fork").Pool(2) as pool: print(pool.map(abs, [-1, -2]))
    """,
    "exec": "time.sleep(0.5); os.execv(sys.executable, [sys.executable, '-c', 'print(1); raise SystemExit(6)'])",
    "signals": """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM]); signal.alarm(1)
        print(signal.sigwait([signal.SIGALRM]))
    """,
    "tracing": """
        seen = set()
        sys.setprofile(lambda frame, *_: seen.add(frame.f_code.co_name))
        try: 1 / 0
        except ZeroDivisionError:
            for _ in range(15): time.sleep(0.1)
        sys.setprofile(None)
        print(seen, threading.enumerate() == [threading.main_thread()], open("/dev/null").fileno() < 10)
    """,
    "exit-hook": "import atexit; atexit.register(lambda: (time.sleep(3), print('flushed'))); sys.exit(2)",
}
PRELUDE = "import gc, os, sys, threading, time\n"


@pytest.mark.parametrize("age", ["OLDEST", thorough("OWN"), "NEWEST"])
def test_the_probe_changes_nothing(site, age):
    python = shutil.which("python") if age == "OWN" else os.environ.get(f"ORCH_TEST_{age}_PYTHON")
    if not python:
        pytest.skip(f"ORCH_TEST_{age}_PYTHON is not set")
    site.hostfile({"n1": 1})
    for name, script in SCRIPTS.items():
        site.write(f"{name}.py", PRELUDE + textwrap.dedent(script))
        commands = {}
        for probe in (False, True):
            folder = site.home / f"{name}-{probe}"
            folder.mkdir()
            keys = {"script": str(site.home / f"{name}.py"), "python": python, "workdir": str(folder), "probe": probe}
            site.job(file=f"{probe}.yaml", grace=60, **keys)
            commands[folder] = site.start("orch", "submit", "hostfile", f"{probe}.yaml")
        without, probed = (outcome(folder, command.finish()) for folder, command in commands.items())
        assert probed == without, name
        assert without["status"] in (0, 1, 2, 6) and "probe failed" not in commands[folder].err, commands[folder].err


def outcome(folder, command):
    files = {path.name: path.read_text() for path in folder.iterdir()}
    errors = re.findall(r"(?m)^\[rank .*", command.err)
    return {"status": command.status, "output": command.out, "errors": errors, "files": files}
