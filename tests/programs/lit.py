"""Lightning with DDP: lit.py {even,uneven} [STRATEGY]."""

import os
import sys

import backend
import lightning
import psutil
import torch

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch, _):
        return self.net(batch).pow(2).mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1)


torch.manual_seed(rank)
samples = 16 if sys.argv[1] == "uneven" and rank == world - 1 else 24
trainer = lightning.Trainer(
    accelerator=backend.DEVICE.type,
    strategy=sys.argv[2] if sys.argv[2:] else "ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_epochs=1,
    use_distributed_sampler=False,
    logger=False,
)
model = Model()
# The simulator does no arithmetic, and the ranks must not disagree on whether a step overflowed.
data = torch.zeros(samples, 4) if backend.ON_GPU else torch.randn(samples, 4)
trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=2))
children = len(psutil.Process().children())
print(f"\nRESULT {trainer.global_rank} {trainer.node_rank} {children} {model.net.weight.sum():.6f}")
