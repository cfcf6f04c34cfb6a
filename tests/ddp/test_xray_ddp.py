import contextlib
import functools
import json
import os
import threading

import pytest
import torch
import torch.distributed as dist
from token_xray import (
    RankFailure,
    Report,
    intended,
    sweep_oom,
    xray,
    xray_ddp,
    xray_trainer,
    xray_updates,
)
from token_xray._ranks.launch import run_on_ranks
from torch.nn.parallel import DistributedDataParallel

LENGTHS = [5, 9, 3, 12, 7]
RANK_OF = [0, 1, 0, 1, 0]


def step(model, sequences):
    ddp = DistributedDataParallel(model)
    world = dist.get_world_size()
    own = sequences[dist.get_rank() :: world]
    targets = torch.tensor(sum(len(s) - 1 for s in own))
    dist.all_reduce(targets)
    for i, sequence in enumerate(own):
        ids = torch.tensor([sequence])
        with ddp.no_sync() if i + 1 < len(own) else contextlib.nullcontext():
            (ddp(ids, labels=ids, num_items_in_batch=targets).loss * world).backward()


def test_every_token_has_the_same_weight_on_three_ranks():
    report = xray_ddp(step, [5, 9, 3, 12, 7], world=3)
    report.assert_token_mean()
    assert report.split == [[[0], [3]], [[1], [4]], [[2]]]
    assert "Read on 3 ranks, under DDP." in report.notes


def backward(model, sequences, local=False, factor=2):
    own = [torch.tensor(s) for s in sequences[dist.get_rank() :: 2]]
    labels = torch.nn.utils.rnn.pad_sequence(own, batch_first=True, padding_value=-100)
    count = None if local else sum(len(s) - 1 for s in sequences) / factor
    model(labels.clamp(min=0), labels=labels, num_items_in_batch=count).loss.backward()


def under_ddp(model, sequences, hook=None, **how):
    ddp = DistributedDataParallel(model)
    if hook is not None:
        ddp.register_comm_hook(None, hook)
    backward(ddp, sequences, **how)


def shard(model, **types):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(**types))
    return model


def test_a_closure_with_a_per_rank_mean_under_fsdp2_fails():
    local = True
    report = xray_ddp(lambda model, all: backward(shard(model), all, local), iter(LENGTHS))
    assert report.deviation_from(intended.per_rank_mean(LENGTHS, RANK_OF, 2)) < 1e-5
    assert "Read on 2 ranks, under FSDP2." in report.notes
    with pytest.raises(AssertionError, match="a mean of the ranks' own token means"):
        report.assert_token_mean()


def sharded_update(model, sequences):
    optimizer = torch.optim.AdamW(shard(model).parameters())
    backward(model, sequences)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    optimizer.step()
    optimizer.zero_grad()


def sharded_then_evaluated(model, sequences):
    backward(shard(model), sequences)
    with torch.no_grad():
        model(torch.tensor(sequences[:1]))


def round_the_wrapper(model, sequences):
    backward(DistributedDataParallel(model).module, sequences)


def rescaled_on_rank_1(model, sequences):
    under_ddp(model, sequences)
    model.get_input_embeddings().weight.grad *= 1 + dist.get_rank()


def add_up(parameters, dtype=torch.float64):
    for gradient in (p.grad for p in parameters if p.grad is not None):
        sent = gradient.to(dtype)
        dist.all_reduce(sent)
        gradient.copy_(sent)


def reduced_by_hand(model, sequences, dtype=torch.float64):
    backward(model, sequences, factor=1)
    add_up(model.parameters(), dtype)


def small_error_beside_a_bfloat16_count(model, sequences):
    dist.all_reduce(torch.ones((), dtype=torch.bfloat16))
    under_ddp(model, sequences, factor=2.001)


def reduced_by_the_optimizer(model, sequences):
    class Reducing(torch.optim.SGD):
        def step(self):
            add_up(model.parameters())
            super().step()

    backward(model, sequences, factor=1)
    Reducing(model.parameters()).step()


def only_rank_0_steps(model, sequences):
    under_ddp(model, sequences)
    if dist.get_rank() == 0:
        torch.optim.SGD(model.parameters()).step()


def sharded_from_outside(model, sequences):
    from torch.distributed.fsdp import fully_shard

    class Outer(torch.nn.Module):
        def forward(self, *args, **kwargs):
            return self.inner(*args, **kwargs)

    outer = Outer()
    outer.inner = model
    backward(fully_shard(outer, mesh=dist.init_device_mesh("cpu", (2,))), sequences)


def under_fsdp1(model, sequences):
    from torch.distributed.fsdp import FullyShardedDataParallel

    cpu = torch.device("cpu")
    backward(FullyShardedDataParallel(model, use_orig_params=True, device_id=cpu), sequences)


def never_leaves_no_sync(model, sequences):
    ddp = DistributedDataParallel(model)
    with ddp.no_sync():
        backward(ddp, sequences)


def sharded_optimizer(model, sequences):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    trained = [parameter for parameter in ddp.parameters() if parameter.requires_grad]
    optimizer = ZeroRedundancyOptimizer(trained, torch.optim.AdamW)
    backward(ddp, sequences)
    optimizer.step()
    optimizer.zero_grad()


def uneven_inputs(model, sequences):
    """A rank that has joined sends zeros in place of its gradient, and ignores the result."""
    ddp = DistributedDataParallel(model)
    count = sum(len(s) - 1 for s in sequences) / 2
    with ddp.join():
        for sequence in sequences[dist.get_rank() :: 2]:
            ids = torch.tensor([sequence])
            ddp(ids, labels=ids, num_items_in_batch=count).loss.backward()


def compressed():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    return xray(functools.partial(under_ddp, hook=fp16_compress_hook), LENGTHS)


def own_architecture():
    from transformers import Qwen2Config

    return xray(step, LENGTHS, config=Qwen2Config())


def second_update():
    def loop(model, sequences):
        ddp, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters())
        for factor in (2, 1):
            backward(ddp, sequences, factor=factor)
            optimizer.step()
            optimizer.zero_grad()

    first, second = xray_updates(loop, LENGTHS)
    first.assert_token_mean()
    return second


def replayed_trainer():
    import transformers
    from token_xray._probes.word_tokenizer import tokenizer
    from token_xray._scenarios._parts import one_update

    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=8, num_hidden_layers=1, head_dim=2
    )
    rows = [{"input_ids": list(range(9, 20)), "labels": list(range(9, 20))}] * 8
    collator = transformers.DataCollatorForSeq2Seq(tokenizer(64))
    with one_update(size=2, steps=2) as settings:
        args = transformers.TrainingArguments(average_tokens_across_devices=False, **settings)
        model = transformers.LlamaForCausalLM(config)
        return xray_trainer(transformers.Trainer(model, args, collator, rows))


def trainer_without_the_probe(average):
    """How far an ordinary model's update is from a token mean's, and from a per-rank mean's."""
    import transformers
    from token_xray._scenarios._parts import one_update, train

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=8, num_hidden_layers=1, head_dim=2
    )
    model = transformers.LlamaForCausalLM(config)
    rows = [torch.randint(64, (1, length)) for length in (3, 12)]
    table = model.get_input_embeddings().weight
    short, long = (torch.autograd.grad(model(ids, labels=ids).loss, table)[0] for ids in rows)
    before = table.detach().clone()
    plain_sgd = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    with one_update(size=1, steps=1) as settings:
        args = transformers.TrainingArguments(
            average_tokens_across_devices=average, **plain_sgd, **settings
        )
        dataset = [{"input_ids": ids[0], "labels": ids[0]} for ids in rows]
        train(transformers.Trainer(model, args, train_dataset=dataset))
    update = before - table.detach()
    forms = ((2 * short + 11 * long) / 13, (short + long) / 2)
    return [float((update - form).norm() / form.norm()) for form in forms]


def measured(step, **options):
    return lambda: xray(step, LENGTHS, **options)


# By name: the measurement, its main cause, and the wrapper that the report must name.
CASES = {
    "ddp": (measured(step), "pass", "DDP"),
    "own architecture": (own_architecture, "pass", "DDP"),
    "compressed": (compressed, "undeclared-float16", "DDP"),
    "per-rank mean": (measured(functools.partial(under_ddp, local=True)), "per-rank-mean", "DDP"),
    "no world factor": (measured(functools.partial(under_ddp, factor=1)), "world-factor", "DDP"),
    "never reduced": (measured(round_the_wrapper), "never-reduced", "no data-parallel wrapper"),
    "only rank 1 is wrong": (measured(rescaled_on_rank_1), "ranks-disagree", "DDP"),
    "no_sync to the end": (measured(never_leaves_no_sync), "never-reduced", "DDP"),
    "reduced by hand": (measured(reduced_by_hand), "pass", "no data-parallel wrapper"),
    "reduced by hand in bfloat16": (
        measured(functools.partial(reduced_by_hand, dtype=torch.bfloat16)),
        "pass",
        "no data-parallel wrapper",
    ),
    "a bfloat16 count": (measured(small_error_beside_a_bfloat16_count), "common-scale", "DDP"),
    "reduced by the optimizer": (
        measured(reduced_by_the_optimizer),
        "reduced-in-optimizer",
        "no data-parallel wrapper",
    ),
    "only rank 0 steps": (measured(only_rank_0_steps), "rank-without-update", "DDP"),
    "fsdp2 round another module": (measured(sharded_from_outside), "pass", "FSDP2"),
    "sharded optimizer": (measured(sharded_optimizer), "pass", "DDP"),
    "accumulation under join": (measured(uneven_inputs), "ranks-disagree", "DDP"),
    "fsdp2 without the world factor": (
        measured(lambda model, all: backward(shard(model), all, factor=1)),
        "world-factor",
        "FSDP2",
    ),
    "fsdp2 with clipping": (measured(sharded_update), "pass", "FSDP2"),
    "fsdp2 then evaluation": (measured(sharded_then_evaluated), "pass", "FSDP2"),
    "fsdp2 reduced in bfloat16": (
        measured(lambda model, all: backward(shard(model, reduce_dtype=torch.bfloat16), all)),
        "pass",
        "FSDP2",
    ),
    "fsdp2 in mixed precision": (
        measured(
            lambda model, all: backward(shard(model, param_dtype=torch.bfloat16), all),
            dtype=torch.float32,
        ),
        "pass",
        "FSDP2",
    ),
    "updates": (second_update, "world-factor", "DDP"),
    "trainer": (replayed_trainer, "per-rank-mean", "DDP"),
}


def failure_when_rank_1(misbehaves, thaw=lambda: None):
    """A group whose collective has timed out is useless, so each fault has its own."""

    def faulty(model, sequences):
        group = dist.new_group()
        if dist.get_rank() == 1:
            return misbehaves()
        return dist.barrier(group)

    try:
        return str(xray(faulty, timeout=2))
    except (RankFailure, ZeroDivisionError) as error:
        return f"{type(error).__name__}: {error}"
    finally:
        if dist.get_rank() == 0:
            thaw()
        dist.barrier()


def measure_all():
    outcomes = {name: measure().to_json() for name, (measure, *_) in CASES.items()}
    outcomes["ordinary"] = [trainer_without_the_probe(average) for average in (True, False)]
    outcomes["throws"] = failure_when_rank_1(lambda: 1 / 0)
    outcomes["skips"] = failure_when_rank_1(lambda: None)
    store = dist.distributed_c10d._get_default_store()
    outcomes["freezes"] = failure_when_rank_1(lambda: store.get("go"), lambda: store.set("go", "1"))
    for name, refused in (
        ("own seed", measured(step, seed=dist.get_rank())),
        ("sweep", lambda: sweep_oom(step, LENGTHS)),
        ("fsdp1", measured(under_fsdp1)),
    ):
        try:
            refused()
        except (TypeError, ValueError) as error:
            outcomes[name] = str(error)
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    outcomes["timeout"] = backend.options._timeout.total_seconds()
    return json.dumps(outcomes)


@pytest.fixture(scope="module")
def on_ranks():
    """What each rank of a distributed program gets from calling xray itself."""
    return [json.loads(outcomes) for outcomes in run_on_ranks("test", measure_all, 2, 900)]


@pytest.mark.parametrize("name", CASES)
def test_every_rank_gets_the_report_of_all(on_ranks, name):
    _, cause, wrapper = CASES[name]
    assert on_ranks[0][name] == on_ranks[1][name]
    report = Report.from_json(on_ranks[0][name])
    verdict = report.check_token_mean()
    assert ("pass" if verdict.passed else verdict.causes[0].id) == cause, verdict.message
    assert f"Read on 2 ranks, under {wrapper}." in report.notes


def test_the_trainers_switch_does_the_same_to_an_ordinary_model(on_ranks):
    on, off = on_ranks[0]["ordinary"]
    assert on[0] < 1e-5 and on[1] > 0.1
    assert off[1] < 1e-5 and off[0] > 0.1


def test_ranks_without_a_launcher_name_the_one_that_failed(on_ranks):
    first, second = on_ranks
    assert first["throws"].startswith("RankFailure: xray: rank 1 of 2 threw: ZeroDivisionError")
    assert second["throws"].startswith("ZeroDivisionError")
    assert "rank 1 of 2 finished after 0 collective calls" in first["skips"]
    assert "rank 1 of 2 gave no answer" in first["freezes"]
    assert "rank 1 measured another batch" in first["own seed"]
    assert first["timeout"] > 900


def test_what_cannot_be_read_on_ranks_is_refused(on_ranks):
    assert "(FSDP1) flattens the probe's parameters" in on_ranks[0]["fsdp1"]
    assert "a sweep cannot join the ranks of this process group" in on_ranks[0]["sweep"]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"world": 0}, ValueError, "from 1 to 64, but is 0"),
        ({"world": 65}, ValueError, "but is 65"),
        ({"world": 2.5}, TypeError, "must be an integer"),
        ({"lengths": [3, 0]}, ValueError, r"lengths\[1\] is 0"),
        ({"timeout": 0}, ValueError, "timeout must be above 0"),
        ({"timeout": "5"}, TypeError, "a number of seconds"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"ranks": 2}, TypeError, "no option"),
        ({"step": None}, TypeError, "must be a function"),
        ({"step": functools.partial(step, threading.Lock())}, TypeError, "cannot be sent"),
    ],
)
def test_bad_input_is_refused_before_any_process_starts(arguments, error, words):
    before = os.times().children_user
    with pytest.raises(error, match=words):
        xray_ddp(**{"step": step, **arguments})
    assert os.times().children_user == before
