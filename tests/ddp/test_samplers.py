import pytest
from accelerate.data_loader import BatchSamplerShard
from token_xray import intended
from torch.utils.data import BatchSampler, DistributedSampler


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("samples", "world"), [(8, 3), (7, 2), (9, 4), (6, 3)])
def test_the_closed_forms_deal_as_the_real_samplers_do(samples, world, drop_last):
    data = range(samples)
    samplers = [DistributedSampler(data, world, r, False, 0, drop_last) for r in range(world)]
    split = intended.distributed_sampler(samples, world, 2, drop_last)
    assert split == [list(BatchSampler(sampler, 2, False)) for sampler in samplers]
    assert sum(intended.copies(split, samples)) == sum(map(len, samplers))
    shards = [BatchSamplerShard(BatchSampler(data, 2, drop_last), world, r) for r in range(world)]
    assert intended.accelerate_shards(samples, world, 2, drop_last) == list(map(list, shards))
