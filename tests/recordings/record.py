"""Records what the probes read in real jobs on the simulated GPU, for tests/unit/test_recordings.py to replay.

SIMGPU=folder PYTHONPATH=tests python tests/recordings/record.py [NAME...]
"""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab import gpu
from lab.site import Site

# The command, the number of ranks, and variables.
JOBS = {
    "ddp-uneven": ("gpu_train.py ddp uneven 1", 3, {}),
    "zero1-uneven": ("gpu_train.py zero1 uneven 1", 2, {}),
    "fsdp-uneven-eval": ("gpu_train.py fsdp uneven-eval 0", 2, {}),
    "uneven-destroy": ("gpu_train.py ddp uneven-destroy 1", 2, {}),
    "pipeline-skip": ("gpu_train.py ddp pipeline-skip 1", 2, {}),
    "gloo-cycle": ("broken.py cycle 1", 2, {"BACKEND": "gloo"}),
    "opposite-orders": ("healthy.py opposite_orders_asleep", 2, {"PAUSE": "9"}),
    "equivalent-calls": ("healthy.py equivalent_calls", 3, {"PAUSE": "10"}),
    "ragged": ("healthy.py ragged", 3, {"PAUSE": "10"}),
    "timeout": ("gpu_train.py ddp timeout 1", 2, {"TIMEOUT": "15"}),
    "peer-died": ("gpu_train.py ddp uneven-exit 1", 2, {"SIMGPU_SOCKETS": "1"}),
}
LOGS = ("timeout", "peer-died")
KEPT_ENTRIES = 16
UNUSED = ("thread_name", "state", "time_discovered_started_ns", "time_discovered_completed_ns", "timeout_ms")


def record(name):
    command, ranks, env = JOBS[name]
    program, *args = command.split()
    with Site(2) as site:
        site.hostfile({"n1": ranks // 2, "n2": ranks - ranks // 2})
        site.job(program=program, args=args, timeout=120, **gpu.simulated(site.home, env | {"RECORD": "1"}))
        job = site.submit().finish()
        if name in LOGS:
            lines = [line.removeprefix("[rank 0 n1] ") for line in job.err.splitlines() if line.startswith("[rank 0")]
            return [line[:400] for line in lines if not line.startswith("frame #") and "socket.cpp" not in line]
        paths = [site.home / f"recording.{rank}" for rank in range(ranks)]
        found = [json.loads(path.read_text()) if path.exists() else {} for path in paths]
    for rank in found:
        for backend, entries in rank.get("reading", {"entries": {}})["entries"].items():
            kept = [{key: value for key, value in entry.items() if key not in UNUSED} for entry in entries]
            rank["reading"]["entries"][backend] = kept[-KEPT_ENTRIES:]
    return found


version = subprocess.check_output(
    [gpu.simulator() / "bin/python", "-c", "import torch.version as v; print(v.__version__)"]
)
path = Path(__file__).with_name(f"torch-{version.decode().partition('+')[0]}.json")
names, recordings = sys.argv[1:] or list(JOBS), json.loads(path.read_text()) if path.exists() else {}
with ThreadPoolExecutor(3) as pool:
    recordings |= zip(names, pool.map(record, names), strict=True)
lines = [f"{json.dumps(name)}:{json.dumps(found, separators=(',', ':'))}" for name, found in recordings.items()]
path.write_text(re.sub(r'"/[^"]*/(site-packages|home|python3\.\d+)/', '"/', "{\n" + ",\n".join(lines) + "\n}\n"))
