"""A stand-in for a training script: rank.py PART. It checks in, waits for the file `go`, and does what that says.

The last rank is the one that fails. The others sleep, as they would in an NCCL collective whose peer has gone.
"""

import os
import signal
import subprocess
import sys
import time

part = sys.argv[-1]
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
last = rank == world - 1


def save_checkpoint(*_):
    time.sleep(1)
    open(f"checkpoint.{rank}", "w").close()
    sys.exit(0)


if part == "stubborn":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if part == "checkpoint":
    signal.signal(signal.SIGTERM, save_checkpoint)
if part == "escapee":  # it keeps the rank's stdout open, outside its session and with no environment
    subprocess.run(["sh", "-c", "setsid env -i sleep 600 &"], check=True)
if part == "workers":
    workers = [subprocess.Popen(["sleep", "600"]) for _ in range(2)]

with open(f".{rank}", "w") as record:
    record.write(f'{{"time": {time.time()}, "parent": {os.getppid()}}}')
os.rename(f".{rank}", f"started.{rank}")

while not os.path.exists("go"):
    time.sleep(0.005 if last else 0.05)
with open("go") as order:
    ending = order.read()
if ending == "succeed":
    sys.exit(0)
if last and ending == "raise":
    raise RuntimeError("staged failure")
if last and ending == "sigkill":
    os.kill(os.getpid(), signal.SIGKILL)
time.sleep(600)
