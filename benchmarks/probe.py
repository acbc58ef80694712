"""What the probe adds to a training step: python -m benchmarks.probe [SECONDS]

Whole runs differ by 10% from noise alone, so one DDP run is cut into short spells, in pairs: in one of each, chosen by
lot, the probes of both ranks are held still. A held probe does its work in the next free spell, so the free spells bear
the cost of the whole run. The cost is their excess, as a share of the whole run.
"""

import sys
from statistics import mean, stdev

from tests.lab.site import Site

TRAINING = """
import gc, random
threads = [task for task in os.listdir("/proc/self/task") if int(task) != os.getpid()]  # before torch makes its own
def spent(): return sum(int(Path(f"/proc/self/task/{task}/schedstat").read_text().split()[0]) for task in threads) / 1e9
(lock,) = (thing._lock for thing in gc.get_objects() if type(thing).__module__ == "_orch_probe.reporter")
import torch, torch.distributed as dist
torch.set_num_threads(1)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))))
optimizer = torch.optim.AdamW(model.parameters())
holding = False
def spell(held):
    global holding
    if held != holding: lock.acquire() if held else lock.release()
    holding, began = held, time.perf_counter()
    for _ in range(10):
        optimizer.zero_grad()
        model(torch.randn(32, 256)).sum().backward()
        optimizer.step()
    return (time.perf_counter() - began) / 10
seconds = float(sys.argv[1])
for _ in range(10): spell(False)
lot, pairs, began, before = random.Random(0), [], time.monotonic(), spent()
while True:
    times = {held: spell(held) for held in lot.sample([False, True], 2)}
    pairs.append([times[False], times[True]])
    over = torch.tensor(time.monotonic() - began > seconds)
    dist.broadcast(over, 0)
    if over: break
if holding: lock.release()
check_in(pairs=pairs, cpu=(spent() - before) / (time.monotonic() - began))
dist.destroy_process_group()
"""

seconds = float(sys.argv[1]) if sys.argv[1:] else 480
with Site(2) as site:
    site.hostfile({"n1": 1, "n2": 1})
    site.job(TRAINING, args=[str(seconds)])
    site.submit().finish(0, seconds + 120)
    run = site.records()[0]
pairs = run["pairs"]
free, held = (mean(column) for column in zip(*pairs, strict=True))
doubt = 1.96 * stdev(one - other for one, other in pairs) / len(pairs) ** 0.5
print(f"{len(pairs)} pairs: {1000 * free:.3f} ms a step in free spells, {1000 * held:.3f} ms in held ones")
print(f"the probe adds {100 * (free - held) / (2 * held):+.2f}% ± {100 * doubt / (2 * held):.2f}% (95%)")
print(f"its thread's CPU time is {100 * run['cpu']:.2f}% of the run")
