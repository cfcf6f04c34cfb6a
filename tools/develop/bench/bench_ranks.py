"""The data-parallel scenarios, and xray_ddp with its ranks' imports."""

import subprocess
import timeit
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from bench_python import collate, show
from token_xray import xray_ddp


def scenarios() -> float:
    command = ["token-xray", "report", "--only", "ddp-*"]
    run = partial(subprocess.run, command, check=True, capture_output=True)
    return sorted(timeit.repeat(run, number=1, repeat=3))[1]


def step(model: Any, sequences: list[list[int]]) -> None:
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    world = dist.get_world_size()
    batch = collate(sequences[dist.get_rank() :: world])
    targets = sum(len(s) - 1 for s in sequences)
    (ddp(**batch, num_items_in_batch=targets).loss * world).backward()


def start_to_verdict(world: int) -> float:
    return timeit.timeit(lambda: xray_ddp(step, world=world).assert_token_mean(), number=1)


def main() -> None:
    show("token-xray report --only 'ddp-*'", scenarios(), "s", "under 5 with all others")
    for world in (2, 8):
        show(f"xray_ddp on {world} ranks, start to verdict", start_to_verdict(world), "s", "none")


if __name__ == "__main__":
    main()
