import torch
import torch.distributed as dist
from token_xray import xray


def step(model, sequences):
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    ids = torch.tensor([sequences[dist.get_rank()]])
    targets = sum(len(s) - 1 for s in sequences)
    (ddp(ids, labels=ids, num_items_in_batch=targets).loss * dist.get_world_size()).backward()


dist.init_process_group("gloo")
report = xray(step, [4, 11])
report.assert_token_mean()
# One write, so that the two hosts cannot mix their lines.
print(report.notes[-1] + "\n", end="", flush=True)
dist.destroy_process_group()
