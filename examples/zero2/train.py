"""DeepSpeed ZeRO-2 training that saves checkpoints and resumes from them. It knows nothing of its launcher.

Each batch depends only on the step and the rank, so a resumed run ends with the same weights as an undisturbed one.
The checkpoint folder must be on a filesystem that all nodes share.
"""

import argparse
import hashlib
import os
import shutil
import time
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--save-every", type=int, default=10)
parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
parser.add_argument("--pause", type=float, default=0, help="seconds a step, to leave time for staging a fault")
parser.add_argument("--crash-at", type=int, help="the last rank raises at this step")
parser.add_argument("--local_rank", type=int, help="passed by `orch deepspeed`")
options = parser.parse_args()

if not torch.cuda.is_available():
    torch.set_num_threads(1)
    deepspeed.ops.__compatible_ops__ = {}  # skips a long build of an optional shared-memory op

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
config = {"train_micro_batch_size_per_gpu": 16, "zero_optimization": {"stage": 2}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), 0.01), config=config)
rank, world = dist.get_rank(), dist.get_world_size()

marker, done = options.checkpoints / "complete", 0
if marker.exists():
    tag = marker.read_text()
    # ZeRO's optimizer shards fit only the world size that saved them. With another, the optimizer starts afresh here.
    # DeepSpeed's universal checkpoints can carry it over.
    resized = len(list((options.checkpoints / tag).glob("*optim_states.pt"))) != world
    engine.load_checkpoint(options.checkpoints, tag, load_module_only=resized)
    done = int(tag.removeprefix("step"))
    print(f"resumed from step {done}")

for step in range(done + 1, options.steps + 1):
    if step == options.crash_at and rank == world - 1:
        raise RuntimeError("this crash is staged")
    inputs = torch.randn(16, 32, generator=torch.Generator().manual_seed(step * world + rank)).to(engine.device)
    loss = torch.nn.functional.mse_loss(engine(inputs), inputs.sin().sum(dim=1, keepdim=True))
    engine.backward(loss)
    engine.step()
    time.sleep(options.pause)
    if step % options.save_every == 0:
        if rank == 0:  # an attempt with more ranks may have begun this checkpoint
            shutil.rmtree(options.checkpoints / f"step{step}", ignore_errors=True)
        dist.barrier()
        engine.save_checkpoint(options.checkpoints, f"step{step}", save_latest=False)
        dist.barrier()
        if rank == 0:
            # Only now has every rank written its shard. The rename means that a kill cannot leave half a marker.
            marker.with_suffix(".new").write_text(f"step{step}")
            os.replace(marker.with_suffix(".new"), marker)
            print(f"step {step} loss {loss.item():.4f} saved")

weights = b"".join(parameter.detach().cpu().numpy().tobytes() for parameter in model.parameters())
print(f"weights {hashlib.sha256(weights).hexdigest()[:16]}")
dist.destroy_process_group()
