"""From the trouble to the launcher's exit, with 4 ranks on 2 hosts: python -m benchmarks.diagnosis"""

import time

from tests.lab.site import Site

for framework in ("ddp", "deepspeed"):
    for case in ("oom", "oom-lingers", "uneven", "uneven-exit"):
        with Site(2) as site:
            site.job(program="train.py", args=[framework, case], grace="30s")
            site.submit().finish()
            took = time.time() - (site.home / "trouble-began").stat().st_mtime
            print(
                f"{framework:10} {case:12} {took:.1f} s  {site.cause['kind']}, ranks {site.cause['ranks']}", flush=True
            )
