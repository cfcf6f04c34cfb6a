"""Closed forms of the samplers that deal an epoch out to ranks."""

from collections.abc import Iterable

from token_xray import _core
from token_xray._support.arguments import integers

# By rank and micro-batch, the indices of the samples: the shape of Report.split.
Split = list[list[list[int]]]
Order = Iterable[int]


def distributed_sampler(
    samples: int, world: int, batch_size: int = 1, drop_last: bool = False, order: Order = ()
) -> Split:
    """torch's DistributedSampler. `order` is the shuffled order, if there is one."""
    shuffled = integers("distributed_sampler", "order", order)
    return _core.distributed_sampler(
        samples, world, _core.Sampling(batch_size, drop_last, shuffled)
    )


def accelerate_shards(
    samples: int, world: int, batch_size: int = 1, drop_last: bool = False, order: Order = ()
) -> Split:
    """Accelerate's sharding, which the transformers Trainer uses."""
    sampling = _core.Sampling(batch_size, drop_last, integers("accelerate_shards", "order", order))
    return _core.accelerate_shards(samples, world, sampling)


def copies(split: Split, sequences: int) -> list[int]:
    """How often each sequence occurs in a split: what `with_multiplicity` takes."""
    return _core.copies(split, sequences)
