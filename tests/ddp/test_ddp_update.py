import functools

import torch
import torch.distributed as dist
from token_xray import measure_ddp_update, measure_epoch, measure_update
from token_xray._ranks.launch import run_on_ranks
from torch.nn.parallel import DistributedDataParallel

LENGTHS = [5, 9, 3, 12]


def step(model, sequences, factor=2, make=torch.optim.SGD, lr=0.1):
    """Divides the summed gradient after backward. `factor` undoes the average over the ranks."""
    ddp = DistributedDataParallel(model)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    own = [torch.tensor(ids) for ids in sequences[dist.get_rank() :: 2]]
    labels = torch.nn.utils.rnn.pad_sequence(own, batch_first=True, padding_value=-100)
    ddp(labels.clamp(min=0), labels=labels, num_items_in_batch=1).loss.backward()
    for weight in trained:
        weight.grad *= factor / sum(len(ids) - 1 for ids in sequences)
    make(trained, lr=lr).step()


def test_an_average_over_ranks_that_is_not_undone():
    update = measure_ddp_update(functools.partial(step, factor=1), LENGTHS)
    update.assert_update([[1 / (2 * 25)] * (n - 1) for n in LENGTHS])
    verdict = update.check_update()
    assert (verdict.causes[0].id, verdict.enters) == ("world-factor", "gradient")


def test_an_epoch_on_new_ranks_that_drops_its_short_window():
    def loop(model, sequences):
        step(model, sequences[:4])

    epoch = measure_epoch(loop, [*LENGTHS, 7], world=2)
    assert epoch.times_trained == [1, 1, 1, 1, 0]
    assert epoch.check_epoch().causes[0].id == "dropped-sequences"


def in_a_process_group():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def sharded(model, sequences):
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
        ids = torch.tensor(sequences[:1])
        model(ids, labels=ids).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    def drifting(model, sequences):
        step(model, sequences)
        if dist.get_rank() == 1:
            for weight in (model.get_input_embeddings().weight, model.lm_head.weight):
                weight.data -= weight.grad

    measure_epoch(step, LENGTHS).assert_epoch()
    zero = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.SGD)
    steps = (step, functools.partial(step, make=zero), drifting, sharded)
    verdicts = [measure_update(each, LENGTHS).check_update() for each in steps]
    return ", ".join("pass" if v.passed else f"{v.causes[0].id} {v.enters}" for v in verdicts)


def test_ranks_that_exist_already_each_get_the_update_of_all():
    expected = "pass, pass, ranks-disagree update, replaced-parameters None"
    assert run_on_ranks("test", in_a_process_group, 2, 120) == [expected] * 2
