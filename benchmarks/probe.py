"""What the probe adds to a training step: python -m benchmarks.probe

Runs with and without it differ by more than 1% from noise alone. So this also measures the probe thread's own CPU
time, which is an upper bound: the script can lose no more than that, even if the thread held the GIL throughout.
"""

import json
from statistics import median

from tests.lab.site import Site

STEPS = """
probe = [task for task in os.listdir("/proc/self/task") if int(task) != os.getpid()]  # before torch makes its own
def spent(): return sum(int(Path(f"/proc/self/task/{task}/schedstat").read_text().split()[0]) for task in probe) / 1e9
import torch, torch.distributed as dist
torch.set_num_threads(1)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(3100):
    if step == 100: began, before = time.perf_counter(), spent()
    optimizer.zero_grad()
    model(torch.randn(32, 256)).sum().backward()
    optimizer.step()
check_in(seconds=time.perf_counter() - began, probe=spent() - before)
dist.destroy_process_group()
"""

with Site(2) as site:
    site.hostfile({"n1": 1, "n2": 1})
    runs = {True: [], False: []}
    for probe in (True, False, False, True, True, False):
        site.run(STEPS, probe=probe)
        runs[probe].append(site.records()[0])
for probe, records in runs.items():
    print(f"probe {json.dumps(probe):5}  ms a step:", *(f"{record['seconds'] / 3:.3f}" for record in records))
print(f"the probe thread's CPU: {median(100 * run['probe'] / run['seconds'] for run in runs[True]):.2f}% of the time")
