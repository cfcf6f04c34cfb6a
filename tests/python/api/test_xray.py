import copy
import gc
import math
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import torch.nn.functional as F
import transformers
from token_xray import Report, intended, xray, xray_updates

LENGTHS = [5, 9, 3, 12, 7, 4, 10, 6]


def cause(report):
    verdict = report.check_token_mean()
    return verdict.outcome, verdict.causes[0].id if verdict.causes else None


def test_the_probe_is_a_float64_llama(token_mean):
    def step(model, sequences):
        assert type(model) is transformers.LlamaForCausalLM
        assert model.dtype == torch.float64
        assert list(map(len, sequences)) == LENGTHS
        token_mean(model, sequences)

    report = xray(step, LENGTHS, 3)
    report.assert_token_mean(1e-5)
    report.assert_pure_rescaling(1e-9)
    assert report.lengths == LENGTHS
    assert report.weights == [pytest.approx([1 / 48] * (n - 1), rel=1e-5) for n in LENGTHS]
    assert report.split == [[[0, 1], [2, 3], [4, 5], [6, 7]]]


def test_a_mean_of_means_matches_its_closed_form(mean_of_means):
    report = xray(mean_of_means, LENGTHS)
    want = intended.mean_of_microbatch_means(LENGTHS, 2)
    assert cause(report) == ("fail", "microbatch-mean")
    assert report.deviation_from(want) < 1e-5
    assert report.deviation_from(intended.token_mean(LENGTHS)) == pytest.approx(1 / 3, rel=1e-4)
    assert report.normalized[4][0] == pytest.approx(48 / (4 * 9), rel=1e-5)
    assert report.min_cos == pytest.approx(1)
    report.assert_weights(want)
    report.assert_weights([[w / 48 for w in row] for row in want])
    with pytest.raises(AssertionError, match="micro-batch means"):
        report.assert_token_mean()
    with pytest.raises(AssertionError):
        report.assert_sequence_mean()


@pytest.mark.parametrize("lengths", [None, [300, 20, 700, 45]])
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float32},
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16},
        {"autocast": torch.bfloat16},
    ],
    ids=str,
)
def test_every_type_tells_right_from_wrong(options, lengths, token_mean, mean_of_means):
    xray(token_mean, lengths, **options).assert_token_mean()
    assert cause(xray(mean_of_means, lengths, **options)) == ("fail", "microbatch-mean")


def test_the_tolerance_follows_a_type_inside_the_loss(collate):
    def step(model, sequences):
        batch = collate(sequences)
        logits = model(batch["input_ids"]).logits[:, :-1].transpose(1, 2)
        losses = F.cross_entropy(logits, batch["labels"][:, 1:], reduction="none")
        (losses.bfloat16().sum() / 48).backward()

    assert xray(step, LENGTHS).assert_token_mean().tolerance == 2e-2


def test_a_declared_loss_passes_and_an_undeclared_one_fails(collate):
    def step(model, sequences):
        batch = collate([[*s, 2] for s in sequences])
        batch["labels"][:, :2] = -100
        logits = model(batch["input_ids"]).logits[:, :-1].transpose(1, 2)
        F.cross_entropy(logits / 2, batch["labels"][:, 1:], label_smoothing=0.1).backward()

    declared = {"temperature": 2, "label_smoothing": 0.1, "adds_eos": True, "prompts": [2] * 8}
    xray(step, LENGTHS, **declared).assert_token_mean()
    for left_out in declared:
        others = {name: value for name, value in declared.items() if name != left_out}
        assert not xray(step, LENGTHS, **others).check_token_mean().passed, left_out


class Extended(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("with_closure", [False, True])
@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.AdamW, Extended])
def test_reads_what_the_optimizer_is_given(optimizer_class, with_closure, token_mean):
    def step(model, sequences):
        optimizer = optimizer_class(model.parameters(), lr=0.5)
        if with_closure:
            optimizer.step(lambda: token_mean(model, sequences))
        else:
            token_mean(model, sequences)
            optimizer.step()
        optimizer.zero_grad()

    xray(step).assert_token_mean()


def test_an_optimizer_for_each_parameter_is_one_update(token_mean):
    def step(model, sequences):
        token_mean(model, sequences)
        for parameter in reversed(list(model.parameters())):
            optimizer = torch.optim.SGD([parameter], lr=1)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    xray(step).assert_token_mean()


def test_a_long_batch_skips_the_idle_layer_and_reads_the_same(mean_of_means):
    def measure(train_layer):
        calls = []

        def step(model, sequences):
            layer = model.model.layers[0]
            layer.self_attn.q_proj.requires_grad_(train_layer)
            layer.register_forward_hook(lambda *_: calls.append(1))
            mean_of_means(model, sequences)

        return xray(step, [700, 900, 300, 200]).weights, len(calls)

    (fast, skipped), (full, ran) = measure(False), measure(True)
    assert (skipped, ran) == (0, 2)
    assert fast == full


def test_an_id_outside_the_probe_is_named(token_mean):
    with pytest.raises(ValueError, match=r"id 151643.*xray_trainer"):
        xray(lambda model, sequences: token_mean(model, [[*s, 151643] for s in sequences]))


def _two_updates(token_mean, last_step=True):
    def loop(model, sequences):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        token_mean(model, sequences[:4])
        optimizer.step()
        optimizer.zero_grad()
        token_mean(model, sequences[4:])
        if last_step:
            optimizer.step()

    return loop


def test_several_updates_fail_and_are_counted(token_mean):
    with pytest.raises(AssertionError, match=r"2 (optimizer )?updates"):
        xray(_two_updates(token_mean), LENGTHS).assert_pure_rescaling()


def test_each_update_has_a_report(token_mean):
    first, second = xray_updates(_two_updates(token_mean), LENGTHS)
    assert [row[0] for row in first.weights] == pytest.approx([1 / 25] * 4 + [0] * 4, abs=1e-7)
    assert [row[0] for row in second.weights] == pytest.approx([0] * 4 + [1 / 23] * 4, abs=1e-7)
    first.assert_token_mean()
    second.assert_token_mean()
    Report.from_json(second.to_json()).assert_weights()


def test_a_wrong_update_fails_among_several(mean_of_means):
    for report in xray_updates(_two_updates(mean_of_means), LENGTHS):
        assert cause(report) == ("fail", "microbatch-mean")


def test_a_gradient_after_the_last_update_fails(token_mean):
    (report,) = xray_updates(_two_updates(token_mean, last_step=False), LENGTHS)
    assert cause(report) == ("fail", "gradient-never-applied")
    with pytest.raises(ValueError, match="no step"):
        xray_updates(token_mean)


def _add_noise(model):
    model.get_input_embeddings().register_forward_hook(lambda m, a, x: x + torch.rand_like(x) / 9)


def _add_dropout(model):
    model.model.norm.register_forward_hook(lambda m, a, x: F.dropout(x, 0.5))


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (_add_noise, "noisy-hidden-state"),
        (_add_dropout, "noisy-hidden-state"),
        (lambda m: setattr(m.lm_head, "weight", m.model.embed_tokens.weight), "tied-embeddings"),
        (lambda m: m.get_input_embeddings().requires_grad_(False), "frozen-embedding"),
        (lambda m: m.lm_head.weight.data.mul_(2), "weights-changed"),
        (lambda m: m.half(), "undeclared-float16"),
    ],
)
def test_a_spoiled_probe_gives_no_reading(spoil, why, token_mean):
    report = xray(lambda model, sequences: (spoil(model), token_mean(model, sequences)))
    assert cause(report) == ("no reading", why)
    assert math.isnan(report.weights[0][0])
    assert math.isnan(report.deviation_from(intended.token_mean(report.lengths)))
    with pytest.raises(AssertionError):
        report.assert_pure_rescaling()


def test_no_backward_gives_no_reading():
    assert cause(xray(lambda model, sequences: None)) == ("no reading", "no-gradient")


def test_a_copy_of_the_probe_is_not_watched(token_mean, mean_of_means):
    def step(model, sequences):
        mean_of_means(copy.deepcopy(model), sequences)
        token_mean(model, sequences)

    report = xray(step)
    report.assert_token_mean()
    assert len(report.split[0]) == 4


def _process_state():
    return (
        random.getstate(),
        numpy.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        torch.is_grad_enabled(),
        torch.get_num_threads(),
        torch.nn.init.normal_,
        torch.autograd.backward,
        torch.autograd.grad,
        torch.nn.Parameter.grad,
        len(torch.optim.Optimizer.step.__globals__["_global_optimizer_pre_hooks"]),
    )


def test_the_process_is_left_as_it_was_even_after_an_exception(token_mean):
    error = KeyError("mine")

    def step(model, sequences):
        transformers.set_seed(1)
        torch.set_num_threads(torch.get_num_threads() + 1)
        raise error

    with torch.no_grad():
        before = _process_state()
        xray(token_mean).assert_token_mean()
        with pytest.raises(KeyError) as raised:
            xray(step)
        assert _process_state() == before
    assert raised.value is error


def test_nothing_holds_on_to_the_probe(token_mean):
    probes = []

    def step(model, sequences):
        probes.append(weakref.ref(model))
        token_mean(model, sequences)

    xray(step).assert_token_mean()
    gc.collect()
    assert probes[0]() is None


def test_two_measurements_can_run_at_once(token_mean, mean_of_means):
    def measure(backward):
        def step(model, sequences):
            backward(model, sequences)
            torch.optim.SGD(model.parameters(), lr=1).step()

        return xray(step).check_token_mean().passed

    before = _process_state()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(measure, [token_mean, mean_of_means] * 4)) == [True, False] * 4
    assert _process_state() == before


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"lengths": []}, ValueError, "xray: "),
        ({"lengths": [3, 0]}, ValueError, r"lengths\[1\] is 0"),
        ({"lengths": [1, 1]}, ValueError, "target"),
        ({"lengths": [5_000_000]}, ValueError, "4,?194,?304"),
        ({"lengths": 5}, TypeError, "list of integers"),
        ({"seed": -1}, ValueError, "seed"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"dtype": torch.int8}, ValueError, "int8"),
        ({"tolerance": math.inf}, ValueError, "finite"),
        ({"autocast": torch.float32}, ValueError, "autocast must be"),
        ({"smoothing": 0.1}, TypeError, "label_smoothing"),
    ],
)
def test_bad_input_is_named(arguments, error, words, token_mean):
    with pytest.raises(error, match=words):
        xray(token_mean, **arguments)
