"""Every optimizer that steps is judged, and so is what a loop leaves out."""

import pytest
import torch
from token_xray import measure_epoch, measure_update, xray, xray_updates

LENGTHS = [5, 9, 3, 12, 7, 4, 10, 6]


def told(report):
    verdict = report.check_token_mean()
    return "pass" if verdict.passed else f"{verdict.outcome}: {verdict.causes[0].id}"


@pytest.mark.parametrize(
    ("factor", "stepped", "want"),
    [
        (1, (0, 1), "pass"),
        (4, (0, 1), "fail: head-gradient"),
        (4, (1, 0), "fail: head-gradient"),
        (1, (0, 1, 1), "fail: stepped-twice"),
        (1, (1, 1, 0), "fail: stepped-twice"),
        (1, (0,), "fail: not-in-optimizer"),
        (1, (1,), "fail: not-in-optimizer"),
    ],
)
def test_an_optimizer_each_for_the_embedding_and_the_head(factor, stepped, want, token_mean):
    def step(model, sequences):
        token_mean(model, sequences)
        model.lm_head.weight.grad *= factor
        for i in stepped:
            optimizer = torch.optim.AdamW((model.model.embed_tokens, model.lm_head)[i].parameters())
            optimizer.step()
        model.zero_grad()

    assert told(xray(step)) == want


def test_any_other_trainable_parameter_needs_an_optimizer_too(token_mean):
    def step(model, sequences):
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
        model.model.norm.requires_grad_(True)
        token_mean(model, sequences)
        optimizer.step()

    assert "no optimizer steps model.norm.weight" in xray(step).check_token_mean().message
    assert measure_update(step).check_update().causes[0].id == "not-in-optimizer"


def test_a_head_without_an_optimizer_fails_an_update_in_any_type(token_mean):
    def step(model, sequences):
        token_mean(model, sequences)
        torch.optim.SGD(model.model.parameters(), lr=0.1).step()

    assert measure_update(step, dtype=torch.bfloat16).check_update().causes[0].id == "head-update"


@pytest.mark.parametrize("lr", [0, 0.1])
@pytest.mark.parametrize(("sign", "want"), [(1, "fail: ascent"), (-1, "pass")])
def test_ascent_fails_unless_the_loss_is_negated(sign, want, lr, collate):
    def step(model, sequences):
        (sign * model(**collate(sequences)).loss).backward()
        torch.optim.AdamW(model.parameters(), lr=lr, maximize=True).step()

    assert told(xray(step)) == want


def test_a_gradient_may_be_set_by_hand_and_a_diagnostic_one_may_follow(collate):
    def step(model, sequences):
        trained = [p for p in model.parameters() if p.requires_grad]
        loss = model(**collate(sequences)).loss.bfloat16()
        for parameter, gradient in zip(trained, torch.autograd.grad(loss, trained), strict=True):
            parameter.grad = gradient
        torch.optim.SGD(trained, lr=0.1).step()
        torch.autograd.grad(model(**collate(sequences)).loss, trained)

    xray(step).assert_token_mean()
    measure_update(step).assert_update()


def test_a_gradient_that_is_set_by_hand_after_the_update_is_left_over(token_mean, collate):
    def step(model, sequences):
        token_mean(model, sequences)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        table = model.model.embed_tokens.weight
        (table.grad,) = torch.autograd.grad(model(**collate(sequences[:2])).loss, [table])

    assert told(xray(step)) == "fail: gradient-never-applied"


def in_windows(windows, token_mean, clears=True):
    def loop(model, sequences):
        optimizer = torch.optim.AdamW(model.parameters())
        for start, end in windows:
            token_mean(model, sequences[start:end])
            optimizer.step()
            if clears:
                optimizer.zero_grad()

    return loop


@pytest.mark.parametrize(
    ("windows", "want"),
    [
        ([(0, 3), (3, 6), (6, 8)], "pass"),
        ([(0, 4), (4, 8)] * 2, "pass"),
        ([(0, 3), (3, 6)], "fail: dropped-sequences"),
        ([(0, 4), (0, 4)], "fail: dropped-sequences"),
        ([(0, 4), (0, 4), (4, 8)], "fail: repeated-sequences"),
    ],
)
def test_a_loop_must_train_all_sequences_equally_often(windows, want, token_mean):
    *earlier, last = map(told, xray_updates(in_windows(windows, token_mean), LENGTHS))
    assert (set(earlier), last) == ({"pass"}, want)


def test_a_loop_that_never_clears_its_gradient(token_mean):
    reports = xray_updates(in_windows([(0, 4), (4, 8)], token_mean, clears=False), LENGTHS)
    assert list(map(told, reports)) == ["pass", "fail: stale-gradient"]


def test_the_default_epoch_has_a_short_last_window(collate):
    def loop(model, sequences):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for start in range(0, len(sequences), 16):
            window = sequences[start : start + 16]
            (model(**collate(window)).loss * len(window) / 16).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert measure_epoch(loop).check_epoch().outcome == "fail"
    assert [told(report) == "pass" for report in xray_updates(loop)] == [True] * 6 + [False]


def test_a_loss_scale_that_is_still_there_is_named(collate):
    def step(model, sequences):
        torch.GradScaler("cpu").scale(model(**collate(sequences)).loss).backward()

    assert told(xray(step, dtype=torch.float32)) == "fail: loss-scale"
