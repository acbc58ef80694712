"""A job for `accelerate launch`."""

import os

import deepspeed
import torch
from accelerate import Accelerator

deepspeed.ops.__compatible_ops__ = {}  # skips a long build of an optional op
torch.set_num_threads(1)
accelerator = Accelerator()
# Without a GPU accelerate counts one process, though DeepSpeed under it trains across all of them.
accelerator.state.deepspeed_plugin.deepspeed_config["train_batch_size"] = 2 * int(os.environ["WORLD_SIZE"])
rank = torch.distributed.get_rank()
torch.manual_seed(rank)
model = torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=2)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.1), loader)
for batch in loader:
    accelerator.backward(model(batch).pow(2).mean())
    optimizer.step()
    optimizer.zero_grad()
total = sum(parameter.sum() for parameter in model.parameters())
facts = [rank, accelerator.distributed_type.value, "ORCH_JOB_ID" in os.environ, f"{total:.6f}"]
print("RESULT", *facts)
torch.distributed.destroy_process_group()
