"""Updates and epochs, read from the change in the weights."""

import copy
import json
from functools import partial

import pytest
import torch
import transformers
from token_xray import intended, measure_epoch, measure_update
from token_xray._scenarios.updates import accelerate_epoch
from token_xray._support.process_state import undisturbed

LENGTHS = [5, 9, 3, 12, 7, 4, 10, 6]


def windows(sequences, size):
    return [sequences[i : i + size] for i in range(0, len(sequences), size)]


def targets(sequences):
    return sum(len(ids) - 1 for ids in sequences)


def backward(model, sequences, count):
    rows = [torch.tensor(ids) for ids in sequences]
    labels = torch.nn.utils.rnn.pad_sequence(rows, True, padding_value=-100)
    model(input_ids=labels.clamp(min=0), labels=labels, num_items_in_batch=count).loss.backward()


def trainable(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def told(verdict):
    if verdict.passed:
        return "pass"
    cause = verdict.causes[0].id
    return f"{cause} at {verdict.enters}" if verdict.outcome == "fail" else f"no reading: {cause}"


def loop(model, sequences):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for window in windows(sequences, 3):
        backward(model, window, targets(window))
        optimizer.step()
        optimizer.zero_grad()


def test_every_sequence_is_trained_once():
    epoch = measure_epoch(loop, [5, 9, 3, 12, 7, 4, 10])
    epoch.assert_epoch()
    assert [update.sequences for update in epoch.updates] == [[0, 1, 2], [3, 4, 5], [6]]


def test_the_update_is_a_token_mean():
    measure_update(loop, [5, 9, 3]).assert_update()


def with_optimizer(make, size=8):
    def run(model, sequences):
        optimizer = make(model.parameters())
        for window in windows(sequences, size):
            for micro in windows(window, 2):
                backward(model, micro, targets(window))
            optimizer.step()
            optimizer.zero_grad()

    return run


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.float32},
        {"dtype": torch.bfloat16},
        {"autocast": torch.bfloat16},
        {"config": transformers.Gemma2Config()},
        {"clipping": True},
    ],
    ids=lambda options: next(iter(options), "default"),
)
@pytest.mark.parametrize("lengths", [LENGTHS, [40, 150, 25, 90]], ids=["short", "long"])
def test_a_right_epoch_passes_and_an_uncleared_gradient_fails(options, lengths):
    def never_clears(model, sequences):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for window in windows(sequences, 3):
            backward(model, window, targets(window))
            optimizer.step()

    decaying = with_optimizer(partial(torch.optim.SGD, lr=0.3, weight_decay=0.1), 3)
    measure_epoch(decaying, lengths, **options).assert_epoch()
    wrong = measure_epoch(never_clears, lengths, **options)
    assert told(wrong.check_epoch()) == "stale-gradient at gradient"


def offloaded(take, size=8):
    """Float32 weights on the host. `take` is what happens to the gradient of micro-batch k."""

    def run(model, sequences):
        device = trainable(model)
        host = [weight.detach().to(torch.float32, copy=True) for weight in device]
        optimizer = torch.optim.SGD(host, lr=0.1)
        for window in windows(sequences, size):
            for kept in host:
                kept.grad = torch.zeros_like(kept)
            for k, micro in enumerate(windows(window, 2)):
                backward(model, micro, targets(window))
                for kept, weight in zip(host, device, strict=True):
                    take(kept.grad, weight.grad, k)
                model.zero_grad()
            optimizer.step()
            for kept, weight in zip(host, device, strict=True):
                weight.data.copy_(kept)

    return run


@pytest.mark.parametrize(
    ("take", "reads", "kept"),
    [
        (lambda buffer, new, k: buffer.add_(new), "pass", range(8)),
        (lambda buffer, new, k: k or buffer.add_(new), "first-microbatch-only at update", (0, 1)),
        (lambda buffer, new, k: buffer.copy_(new), "last-microbatch-only at update", (6, 7)),
    ],
)
def test_an_offloaded_copy(take, reads, kept):
    update = measure_update(offloaded(take), LENGTHS, lr=0.1)
    assert not update.optimizer_seen
    update.gradient.assert_token_mean()
    update.assert_update([[(i in kept) / 48] * (n - 1) for i, n in enumerate(LENGTHS)])
    assert told(update.check_update()) == reads
    epoch = measure_epoch(offloaded(take, 4), LENGTHS, lr=0.1)
    assert told(epoch.check_epoch()) == reads


def with_hooks(rows, make=torch.optim.SGD):
    def run(model, sequences):
        def release(weight, optimizer):
            optimizer.step()
            optimizer.zero_grad()

        for weight in trainable(model):
            weight.register_post_accumulate_grad_hook(
                partial(release, optimizer=make([weight], lr=0.1))
            )
        micro_batches = windows(sequences, rows)
        for micro in micro_batches:
            backward(model, micro, targets(micro) * len(micro_batches))

    return run


def test_optimizer_hooks_are_right_without_accumulation_and_wrong_with_it():
    measure_update(with_hooks(8), LENGTHS).assert_update()
    update = measure_update(with_hooks(2), LENGTHS)
    assert told(update.check_update()) == "optimizer-in-backward at update"
    assert update.applied.deviation_from(intended.mean_of_microbatch_means(LENGTHS, 2)) < 1e-5
    for verdict in (
        measure_update(with_hooks(2, torch.optim.Adam), LENGTHS).check_update(),
        measure_epoch(with_hooks(2), LENGTHS).check_epoch(),
    ):
        assert told(verdict) == "optimizer-in-backward at update"


def test_leftover_microbatches_are_never_trained():
    def run(model, sequences):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for window in windows(sequences, 3):
            backward(model, window, targets(window))
            if len(window) == 3:
                optimizer.step()
                optimizer.zero_grad()

    epoch = measure_epoch(run, LENGTHS)
    assert epoch.times_trained == [1, 1, 1, 1, 1, 1, 0, 0]
    assert told(epoch.check_epoch()) == "leftover-microbatches at update"
    with pytest.raises(AssertionError, match="sequences 6 and 7 were never trained"):
        epoch.assert_trained_once()


@pytest.mark.parametrize("inside", [False, True])
def test_clipping(inside):
    def step(model, sequences):
        for k, micro in enumerate(windows(sequences, 4)):
            backward(model, micro, targets(sequences))
            if inside or k == 1:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    acting = measure_update(step, LENGTHS, clipping=True).check_update()
    idle = measure_update(step, LENGTHS).check_update()
    assert told(acting) == ("clipped-inside-accumulation at gradient" if inside else "pass")
    assert idle.passed != inside


def summed_in_bfloat16(repeats, seed=None):
    """Equal micro-batches. With a seed, the sum is rounded stochastically."""

    def step(model, sequences):
        ids, weights = torch.tensor(sequences), trainable(model)
        loss = model(input_ids=ids, labels=ids).loss / repeats
        random = None if seed is None else torch.Generator().manual_seed(seed)
        total = torch.zeros((), dtype=torch.bfloat16)
        for _ in range(repeats):
            exact = (
                total + torch.stack(torch.autograd.grad(loss, weights, retain_graph=True)).float()
            )
            if random is not None:
                noise = torch.randint(1 << 16, exact.shape, generator=random, dtype=torch.int32)
                exact = ((exact.view(torch.int32) + noise) & -(1 << 16)).view(torch.float32)
            total = exact.bfloat16()
        for weight, gradient in zip(weights, total, strict=True):
            weight.data.sub_(gradient)

    return step


@pytest.mark.parametrize("repeats", [512, 1024])
def test_a_bfloat16_sum_stops_after_256_microbatches_under_nearest_rounding(repeats):
    update = measure_update(summed_in_bfloat16(repeats), [5], lr=1)
    assert told(update.check_update()) == "low-precision-accumulator at update"
    assert update.applied.normalized[0] == pytest.approx([256 / repeats] * 4, rel=0.05)


def test_a_bfloat16_sum_is_right_on_average_under_stochastic_rounding():
    runs = [measure_update(summed_in_bfloat16(512, seed), [33], lr=1) for seed in range(2)]
    weights = [w for update in runs for w in update.applied.normalized[0]]
    # A step's variance is at most its term times one unit in the last place, 2^-7 of the sum.
    deviation = 2**-3.5
    assert sum(weights) / len(weights) == pytest.approx(1, abs=4 * deviation / len(weights) ** 0.5)
    for update in runs:
        update.assert_update(tol=4 * deviation)


def test_ascent_enters_at_the_update():
    def undone(model, sequences):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, maximize=True)
        backward(model, sequences, targets(sequences))
        optimizer.step()

    assert told(measure_update(undone, LENGTHS).check_update()) == "wrong-sign at update"


@pytest.mark.parametrize("order", [1, -1])
def test_an_optimizer_and_a_rate_for_each_parameter(order):
    def run(model, sequences):
        optimizers = [torch.optim.SGD([w], lr=0.1 + i) for i, w in enumerate(trainable(model))]
        for window in windows(sequences, 3):
            backward(model, window, targets(window))
            for optimizer in optimizers[::order]:
                optimizer.step()
            model.zero_grad()

    measure_epoch(run, LENGTHS).assert_epoch()


def test_a_closure_and_a_loss_scale():
    def with_closure(model, sequences):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer.step(lambda: backward(model, sequences, targets(sequences)))

    def scaled(model, sequences):
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.GradScaler("cpu")
        ids = torch.tensor(sequences)
        scaler.scale(model(input_ids=ids, labels=ids).loss).backward()
        scaler.step(optimizer)

    measure_update(with_closure, LENGTHS).assert_update()
    measure_update(scaled, [5, 5], dtype=torch.float32).assert_update()


def after(change):
    def run(model, sequences):
        change(model)
        loop(model, sequences)

    return run


def replace_embedding(model):
    table = model.get_input_embeddings()
    table.weight = torch.nn.Parameter(table.weight.detach().clone())


def evaluates_an_average(model, sequences):
    weights = trainable(model)
    averages = [weight.detach().clone() for weight in weights]
    loop(model, sequences[:3])
    kept = [weight.detach().clone() for weight in weights]
    with torch.no_grad():
        for weight, average in zip(weights, averages, strict=True):
            weight.copy_(average.lerp(weight, 0.1))
        model(torch.tensor(sequences[:1]))
        for weight, values in zip(weights, kept, strict=True):
            weight.copy_(values)
    loop(model, sequences[3:])


def clipped_by(clip):
    def step(model, sequences):
        backward(model, sequences, targets(sequences))
        clip(model.parameters())
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    return step


def test_clipping_by_value_is_not_taken_for_rounding():
    step = clipped_by(partial(torch.nn.utils.clip_grad_value_, clip_value=1))
    assert told(measure_update(step, clipping=True).check_update()) == "no reading: not-sgd"


@pytest.mark.parametrize(
    ("run", "why"),
    [
        (with_optimizer(torch.optim.AdamW), "not-sgd"),
        (with_optimizer(partial(torch.optim.Adam, eps=1.0)), "not-sgd"),
        (with_optimizer(partial(torch.optim.SGD, momentum=0.9), 2), "momentum"),
        (with_optimizer(partial(torch.optim.SGD, momentum=0.9, nesterov=True)), "momentum"),
        (with_optimizer(partial(torch.optim.SGD, lr=0)), "zero-rate"),
        (offloaded(lambda buffer, new, k: buffer.add_(new)), "unknown-rate"),
        (lambda model, sequences: None, "no-gradient"),
        (after(lambda model: model.lm_head.weight.data.mul_(2)), "weights-changed"),
        (after(lambda model: model.model.requires_grad_(False)), "frozen-embedding"),
        (evaluates_an_average, "weights-changed"),
        (after(replace_embedding), "replaced-parameters"),
        (lambda model, sequences: loop(copy.deepcopy(model), sequences), "no-gradient"),
    ],
)
def test_what_cannot_be_read_is_no_reading(run, why):
    epoch = measure_epoch(run, LENGTHS)
    assert told(epoch.check_epoch()) == told(epoch.check_trained_once()) == f"no reading: {why}"
    with pytest.raises(AssertionError, match="no reading"):
        epoch.assert_epoch()


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="measure_update: lr must be finite and above 0"):
        measure_update(loop, lr=0)
    with pytest.raises(TypeError, match="lr must be a number"):
        measure_epoch(loop, lr="0.1")
    with pytest.raises(TypeError, match="must be a function"):
        measure_epoch(None)
    with pytest.raises(ValueError, match="epochs must be at least 1"):
        measure_epoch(loop).check_epoch(0)


def test_a_failure_is_saved_with_its_stage(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN_XRAY_REPORT_DIR", str(tmp_path))
    with pytest.raises(AssertionError, match="Enters: at the update"):
        measure_update(with_hooks(2), LENGTHS).assert_update()
    (saved,) = tmp_path.iterdir()
    assert json.loads(saved.read_text())["aggregation"]["panels"][0]["enters"] == "update"


def test_accelerates_short_window_without_the_probe():
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    model, ids = transformers.LlamaForCausalLM(config).double(), [3, 4, 5, 6]
    reference = copy.deepcopy(model)
    with undisturbed():
        accelerate_epoch(model, [ids, ids])
    backward(reference, [ids], 3)
    expected = reference.lm_head.weight - 0.1 * 2 / 3 * reference.lm_head.weight.grad
    torch.testing.assert_close(model.lm_head.weight, expected, rtol=0, atol=1e-8)
