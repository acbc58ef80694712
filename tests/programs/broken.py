"""Jobs that cannot finish: broken.py SHAPE CULPRIT."""

import os
import sys
import time

import backend
import torch.distributed as dist
from backend import ones

shape, culprit = sys.argv[1], int(sys.argv[2])
backend.init()
rank = dist.get_rank()
odd = rank == culprit
first, second = dist.new_group(), dist.new_group()


def step(skip_first=False):
    if not skip_first:
        dist.all_reduce(ones(8), group=first)
    dist.broadcast(ones(4), 0, group=second)
    dist.barrier(group=second)


for _ in range(10):
    step()

if shape == "out-of-step":
    step(skip_first=odd)
elif shape == "lone-collective":
    if odd:
        dist.all_gather_object([None] * dist.get_world_size(), "only I ask")  # the lone call
elif shape == "cycle":
    for group in (second, first) if odd else (first, second):
        dist.all_reduce(ones(8), group=group)
elif shape in ("cycle-item", "cycle-synchronize"):  # on a GPU, the host is held up before its second call
    for group in (second, first) if odd else (first, second):
        dist.all_reduce(total := ones(8), group=group)
        total[0].item() if shape == "cycle-item" else backend.torch.cuda.synchronize()
elif shape == "sizes":
    dist.all_reduce(ones(8 + odd), group=first)
elif shape == "never-synchronizes":
    if odd:
        dist.broadcast(ones(3), 0, group=first)
    while True:
        dist.all_reduce(ones(8), group=first)
        time.sleep(0.1)
elif shape == "full-queue":
    for _ in range(0 if odd else 5000):
        dist.all_reduce(ones(8), group=first)
    dist.barrier()
elif shape == "lone-group" and odd:
    dist.barrier(group=dist.new_group())
elif shape == "both-send":
    dist.send(ones(64), (rank + 1) % backend.world)
    dist.recv(ones(64), (rank - 1) % backend.world)
elif shape == "vanishes" and odd:
    os._exit(0)
elif shape == "symmetric":
    dist.all_reduce(ones(3), group=(first, second)[rank % 2])
elif shape == "evicted":  # the recorder's ring forgets the groups above
    busy = dist.new_group()
    for _ in range(2100):
        dist.all_reduce(ones(1), group=busy)
    dist.all_reduce(ones(1), group=first if odd else busy)
elif shape == "destroyed" and odd:
    dist.destroy_process_group(first)  # still referenced, so its connections stay open and nobody is told
    time.sleep(600)
elif shape == "late-exit" and odd:
    dist.destroy_process_group()
    del first, second
    time.sleep(1.5)
    sys.exit(7)
elif shape == "late-exception" and odd:
    try:
        raise ValueError("the real cause")
    finally:
        dist.destroy_process_group()
        del first, second
        time.sleep(1.5)
step()
