"""Lets one program run on Gloo or, with BACKEND=nccl, on a real or simulated GPU."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

NAME = os.environ.get("BACKEND", "gloo")
ON_GPU = "nccl" in NAME
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

torch.set_num_threads(1)
if ON_GPU:
    torch.cuda.set_device(DEVICE)
if os.environ.get("RECORD"):
    import recording  # noqa: F401


def init(**options):
    if os.environ.get("DEVICE_ID"):
        options["device_id"] = DEVICE
    dist.init_process_group(NAME, timeout=timedelta(seconds=float(os.environ.get("TIMEOUT", 600))), **options)


def ones(*shape):
    return torch.ones(*shape, device=DEVICE)


def kernel(seconds):
    """Keep the GPU busy, and not the host."""
    torch.cuda._sleep(int(2e9 * seconds))
