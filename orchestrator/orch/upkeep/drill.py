"""Short jobs of orch's own, on the user's hosts: the faults of `orch drill`, and the all-reduce of `orch check`."""

import asyncio
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from orch.model.launch import Launch, RankOptions
from orch.model.plan import Placement
from orch.model.spec import Notify
from orch.runtime.runner import Runner
from orch.store.home import Home
from orch.store.reading import LogText, View
from orch.store.store import Store
from orch.transport import visit
from orch.transport.dialer import Dialer
from orch.transport.errors import DialError
from orch_agent.protocol.messages import Clean

from .preflight import Result

_GRACE = 2.0

# Every rank has a worker and a daemon that has left its session and environment. On USR1 the last plays its part.
_DUMMY = """
import os, signal, subprocess, sys, time
part, last = sys.argv[1], int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
if part == "stubborn":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
idle = [sys.executable, "-S", "-c", "import time; time.sleep(300)"]
subprocess.Popen(idle)
subprocess.Popen(idle, env={"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}, start_new_session=True)
agent = os.getppid()
print("ready")
signal.sigtimedwait([signal.SIGUSR1], 300)
if part == "finish":
    sys.exit(0)
if last and part in ("raise", "stubborn"):
    raise RuntimeError("staged by orch drill")
if last and part == "sigkill":
    os.kill(os.getpid(), signal.SIGKILL)
if last and part == "agent" and open(f"/proc/{agent}/comm").read() == "orch-agent\\n":
    os.kill(agent, signal.SIGKILL)
time.sleep(300)
"""

_ALL_REDUCE = """
import os, time, torch, torch.distributed as dist
gpu = torch.cuda.is_available() and dist.is_nccl_available()
if gpu:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if gpu else "gloo")
for _ in range(2):
    values = torch.ones(1 << 20, device="cuda" if gpu else "cpu")
    began = time.perf_counter()
    dist.all_reduce(values)
    assert bool((values == dist.get_world_size()).all()), "the sum is wrong"
took = time.perf_counter() - began
print(f"result: {dist.get_backend()}, 4 MiB across {dist.get_world_size()} ranks in {took * 1000:.0f} ms")
dist.destroy_process_group()
"""


@dataclass(frozen=True)
class Fault:
    name: str
    part: str
    expected: str | None  # the kind of cause


FAULTS = (
    Fault("success, with daemons left", "finish", None),
    Fault("a rank raises", "raise", "exception"),
    Fault("a rank raises, peers ignore TERM", "stubborn", "exception"),
    Fault("a rank gets SIGKILL", "sigkill", "signal"),
    Fault("an agent gets SIGKILL", "agent", "node_lost"),
    Fault("the launcher's connections close", "vanish", None),
)


@dataclass(frozen=True)
class Drilled:
    started: bool
    seconds: float = 0.0
    survivors: int = 0
    verdict: str = ""
    problem: str = ""


@contextmanager
def _trial(launch: Launch, source: str, **changes: object) -> Iterator[Runner]:
    """In a store of its own, so that it shows in no job list and marks no node as bad."""
    quiet = {"notify": Notify(), "restart": launch.spec.restart.model_copy(update={"max": 0}), "per_node": False}
    spec = launch.spec.model_copy(update={**quiet, "timeout": 180, "grace": _GRACE, **changes})
    launch = replace(launch, id=secrets.token_hex(6), spec=spec, options=RankOptions(inline_script=source))
    with tempfile.TemporaryDirectory(prefix="orch-trial-") as folder:
        home = Home(Path(folder))
        home.create()
        home.job(launch.id).path.mkdir()
        runner = Runner(launch, Store(home), Dialer(launch))
        runner.begin(launch)
        yield runner


def _output(runner: Runner, rank: int | None = None) -> str:
    return (LogText(runner.journal.folder, runner.report(), None, View(rank)).read(64 << 20) or b"").decode(
        errors="replace"
    )


async def try_all_reduce(launch: Launch) -> Result:
    unsynced = {"sync": False, "workdir": "~", "setup": None} if launch.spec.sync else {}
    with _trial(launch, _ALL_REDUCE, args=[], **unsynced) as runner:
        if cause := (await runner.run())["cause"]:
            return Result("all-reduce", "fail", f"{cause['message']}; check the firewall and NCCL_SOCKET_IFNAME")
        return Result("all-reduce", "ok", _output(runner, 0).partition("result: ")[2].partition("\n")[0])


async def stage(launch: Launch, fault: Fault) -> Drilled:
    with _trial(launch, _DUMMY, args=[fault.part]) as runner:
        running, plan = asyncio.ensure_future(runner.run()), runner.job.attempt.plan
        while _output(runner).count("] ready\n") < plan.world_size:
            if running.done():
                cause = running.result()["cause"]
                problem = f"{cause['message']}\n{cause['detail']}".strip() if cause else "it ended early"
                return Drilled(False, problem=problem)
            await asyncio.sleep(0.05)
        struck = time.monotonic()
        if fault.part == "vanish":
            running.cancel()  # which drops every link without a word, as the launcher's death would
            verdict, problem = "each node stopped its own ranks", ""
        else:
            runner.signal("USR1")
            cause = (await running)["cause"]
            verdict = cause["message"] if cause else "every rank exited 0"
            problem = "" if (cause and cause["kind"]) == fault.expected else f"unexpected verdict: {verdict}"
        seconds = time.monotonic() - struck
        dial = Dialer(launch)

        async def survivors(placement: Placement) -> int:
            """Counted, and ended, over a new login."""
            order = Clean(False, [plan.launch.tag(1, placement.index)])
            while True:
                found = await visit.clean(dial, placement.host, launch.python, order)
                if not found.live_jobs or time.monotonic() > struck + 30:
                    return len(found.ended) + len(found.unkillable) + found.live_jobs

        try:
            left = sum(await asyncio.gather(*map(survivors, plan.placements)))
        except DialError as error:
            return Drilled(True, seconds, 0, verdict, f"survivors could not be counted: {error}")
        if fault.part == "vanish":
            seconds = time.monotonic() - struck
        return Drilled(True, seconds, left, verdict, problem or ("processes were left" if left else ""))
