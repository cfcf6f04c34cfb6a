import contextlib

import pytest
import torch.distributed as dist
from token_xray import RankFailure, leaks
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import DataCollatorWithFlattening


def own_pack(sequences):
    own = sequences[dist.get_rank() :: dist.get_world_size()]
    return DataCollatorWithFlattening()([{"input_ids": ids} for ids in own])


def cached_on(rank):
    def step(model, sequences):
        ddp = DistributedDataParallel(model)
        ddp(**own_pack(sequences), use_cache=dist.get_rank() == rank).loss.backward()

    return step


def test_a_right_step_keeps_documents_apart_on_two_ranks():
    assert leaks(cached_on(None), world=2).assert_no_leak().blind_spots == []


def test_finds_a_leak_on_one_rank():
    report = leaks(cached_on(1), [5, 7, 4, 9], world=2)
    assert report.check_no_leak().causes[0].id == "cache-overrides-positions"
    assert report.matrix[2][0] == 0 < report.matrix[3][1]
    assert "The leaks are on rank 1." in report.notes


def sharded(model):
    for module in (*model.model.layers, model):
        fully_shard(module)
    return model


def reentrant(model):
    model.activation_checkpointing_enable({"use_reentrant": True})
    return DistributedDataParallel(model)


@pytest.mark.parametrize(("wrap", "why"), [(sharded, "collective call"), (reentrant, "reentrant")])
def test_refuses_what_would_reduce_in_the_extra_passes_even_if_the_step_catches_it(wrap, why):
    def step(model, sequences):
        with contextlib.suppress(ValueError):
            wrap(model)(**own_pack(sequences), use_cache=False).loss.backward()

    with pytest.raises(RankFailure, match=f"cannot run on ranks, because .*{why}"):
        leaks(step, world=2)
