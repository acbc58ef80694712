"""Jobs that look stuck and are not: healthy.py PATTERN... Each pause is longer than a deadlock takes to be proven."""

import ctypes
import os
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

PAUSE = 4
torch.set_num_threads(1)
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
a, b = dist.new_group(), dist.new_group()


def reduce(group=None, **options):
    return dist.all_reduce(torch.ones(4), group=group, **options)


def train(batches, model=None):
    model = model or DistributedDataParallel(torch.nn.Linear(4, 1))
    for batch in batches:
        model(batch).sum().backward()


def checkpoint():
    time.sleep(PAUSE * (rank == 0))


def evaluation():
    end = time.monotonic() + PAUSE
    while rank == 1 and time.monotonic() < end:
        torch.randn(100, 100).inverse()


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        time.sleep(PAUSE * (rank == 1 and index == 2))
        return torch.ones(4)


def slow_loader():
    train(torch.utils.data.DataLoader(SlowData(), num_workers=1))


def compiling():
    if rank == 0:
        assert torch.compile(lambda x: x.sin() * 2)(torch.zeros(4)).sum() == 0


def held_gil():
    ctypes.PyDLL(None).sleep(PAUSE * (rank == 0))


def join():
    def batches():
        for index in range(2 + 2 * rank):
            time.sleep(PAUSE * (index == 3))
            yield torch.ones(4)

    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    with model.join():
        train(batches(), model)


def opposite_orders():
    works = []
    for group in (a, b) if rank else (b, a):
        works.append(reduce(group, async_op=True))
        time.sleep(PAUSE * (rank == 0 and len(works) == 1))
    for work in works:
        work.wait()


def background_thread():
    """The main threads form a cycle, which a thread breaks later."""
    if rank == 0:
        thread = threading.Thread(target=lambda: (time.sleep(PAUSE), reduce(b)))
        thread.start()
        reduce(a)
        thread.join()
    else:
        reduce(b)
        reduce(a)


def timer_thread():
    """The same, from a thread that runs none of our code."""
    if rank == 0:
        timer = threading.Timer(PAUSE, dist.all_reduce, [torch.ones(4)], {"group": b})
        timer.start()
        reduce(a)
        timer.join()
    else:
        reduce(b)
        reduce(a)


def point_to_point():
    """Ranks 0 and 1 seem to wait for each other, but rank 0 really waits for a message from rank 2."""
    pair, other = dist.new_group([0, 1]), dist.new_group([0, 1])
    if rank == 0:
        work = reduce(pair, async_op=True)
        dist.irecv(torch.ones(1), 2).wait()
        reduce(other)
        work.wait()
    elif rank == 1:
        reduce(other)
        reduce(pair)
    else:
        time.sleep(PAUSE)
        dist.send(torch.ones(1), 0)


def again():
    dist.destroy_process_group()
    time.sleep(PAUSE * (rank == 1))
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/again", rank=rank, world_size=world)
    time.sleep(PAUSE * (rank == 0))


def caught_exception():
    try:
        raise ValueError("logged and survived")
    except ValueError:
        sys.excepthook(*sys.exc_info())
    time.sleep(PAUSE)


def finish_early():
    rest = dist.new_group([0, 1])
    if rank < 2:
        time.sleep(PAUSE * rank)
        reduce(rest)
    time.sleep(0.5)  # torch sometimes aborts if Python exits while a Gloo thread still frees the last tensor
    sys.exit(0)


for name in sys.argv[1:]:
    print("trying", name)
    globals()[name]()
    dist.barrier()
dist.destroy_process_group()
