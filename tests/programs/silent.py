"""Work that prints nothing, for longer than a hang.kill_after of 8 s: silent.py PHASE..."""

import os
import sys
import time
from pathlib import Path

import backend
import torch
import torch.distributed as dist
from backend import ones, rank

STEPS = 40
backend.init()
data = ones(4)
dist.all_reduce(data)


def collectives():
    for _ in range(STEPS):
        time.sleep(0.3)
        dist.all_reduce(data)
        data.tolist()


def transfers():
    for _ in range(STEPS):
        time.sleep(0.3 * rank)
        (dist.send if rank else dist.recv)(data, 1 - rank)
        data.tolist()


def replays():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        backend.kernel(0.3)
        dist.all_reduce(data)
    for _ in range(STEPS):
        graph.replay()
        data.tolist()


def late():
    time.sleep(float(os.environ["PAUSE"]) * rank)
    dist.all_reduce(data)
    data.tolist()
    os._exit(0)


def stuck():
    Path("reached-stuck").touch()
    time.sleep(600 * rank)
    dist.barrier()


for phase in sys.argv[1:]:
    globals()[phase]()
dist.destroy_process_group()
