"""From a killed rank to the next training step: python -m benchmarks.restart [RUNS]

The job is examples/zero2 on two hosts, with one rank each. It saves every step, so the next step's line marks the time.
"""

import re
import shutil
import sys
import time
from statistics import median

from tests.lab.cluster import PATH, wait_for
from tests.lab.site import REPOSITORY, Site

ARGS = ["--steps", "100000", "--save-every", "1", "--pause", "0.05"]
LIMIT = 45


def command(launcher, site):
    if launcher != "torchrun":
        site.job(script="train.py", args=ARGS, restart={"max": 1, "backoff": 0, "warm": launcher == "orch, warm"})
        return ["orch", "submit", "hostfile", "job.yaml"]
    options = ["--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-endpoint=n1:29400", "--rdzv-id=lab"]
    torchrun = ["env", "PYTHONUNBUFFERED=1", shutil.which("torchrun", path=PATH), *options]
    return ["pdsh", "-R", "ssh", "-w", "n1,n2", *torchrun, "train.py", *ARGS]


def measure(launcher):
    with Site(2) as site:
        shutil.copytree(REPOSITORY / "examples/zero2", site.home, dirs_exist_ok=True)
        site.hostfile({"n1": 1, "n2": 1})
        running = site.start(*command(launcher, site)).said("step 3 loss")
        if launcher == "orch, warm":
            running.said("standbys are ready", 300)
        struck = time.monotonic()
        site.kill(min(site.find("n2", "-u train.py")))
        recovered = wait_for(lambda: re.search(r"(?s)resumed from.*step \d+ loss", running.out), LIMIT, 0.01)
        return time.monotonic() - struck if recovered else float("inf")


if __name__ == "__main__":
    times = {name: [] for name in ("orch, warm", "orch, cold", "torchrun")}
    for _ in range(int(sys.argv[1]) if sys.argv[1:] else 3):
        for name, found in times.items():
            found.append(measure(name))
    for name, found in times.items():
        print(f"{name:11} {median(found):6.2f} s   ({', '.join(f'{seconds:.2f}' for seconds in found)})")
    print(f"warm / cold {median(times['orch, warm']) / median(times['orch, cold']):.2f}; inf is not within {LIMIT} s")
