"""Jobs that cannot finish: broken.py SHAPE CULPRIT."""

import sys
import time

import torch
import torch.distributed as dist

shape, culprit = sys.argv[1], int(sys.argv[2])
torch.set_num_threads(1)
dist.init_process_group("gloo")
rank = dist.get_rank()
odd = rank == culprit
first, second = dist.new_group(), dist.new_group()


def step(skip_first=False):
    if not skip_first:
        dist.all_reduce(torch.ones(8), group=first)
    dist.broadcast(torch.ones(4), 0, group=second)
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
        dist.all_reduce(torch.ones(8), group=group)
elif shape == "symmetric":
    dist.all_reduce(torch.ones(3), group=(first, second)[rank % 2])
elif shape == "evicted":  # the recorder's ring forgets the groups above
    busy = dist.new_group()
    for _ in range(2100):
        dist.all_reduce(torch.ones(1), group=busy)
    dist.all_reduce(torch.ones(1), group=first if odd else busy)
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
