"""A rank whose step starts the process group, as a Trainer does. Then rank 0 goes away."""

import os
import socket

import torch
import torch.distributed as dist
from token_xray import RankFailure, xray

RANK = int(os.environ["RANK"])


def loopback_store():
    """The one that torch makes from the variables would listen on every interface."""
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    listener = socket.create_server(address).detach() if RANK == 0 else None
    return dist.TCPStore(*address, 2, RANK == 0, master_listen_fd=listener)


def step(model, sequences):
    dist.init_process_group("gloo", rank=RANK, world_size=2, store=loopback_store())
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    ids = torch.tensor([sequences[RANK]])
    ddp(ids, labels=ids).loss.backward()


report = xray(step, [4, 11])
print(report.check_token_mean().causes[0].id, report.notes[-1], flush=True)
dist.barrier()
if RANK == 0:
    os._exit(0)
try:
    xray(step, [4, 11])
except RankFailure as failure:
    print(failure.kind, failure.rank, flush=True)
