"""From the trouble to the launcher's exit, with 4 ranks on 2 hosts: python -m benchmarks.diagnosis

With SIMGPU set to a folder made by tests/simgpu/install, the jobs run on NCCL, on the simulated GPU.
"""

import time

from tests.lab import gpu
from tests.lab.site import Site

for framework in ("ddp", "zero2"):
    for case in ("oom", "oom-lingers", "uneven", "uneven-exit"):
        with Site(2) as site:
            if gpu.simulator():
                site.job(program="gpu_train.py", args=[framework, case, 3], grace=2, **gpu.simulated(site.home))
            else:
                site.job(program="train.py", args=[framework.replace("zero2", "deepspeed"), case], grace=2)
            site.submit().finish()
            took = time.time() - (site.home / "trouble-began").stat().st_mtime
            verdict = f"{site.cause['kind']}, ranks {site.cause['ranks']}"
            print(f"{framework:6} {case:12} {took:.1f} s  {verdict}", flush=True)
