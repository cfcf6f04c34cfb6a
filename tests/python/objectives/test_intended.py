import math
import subprocess
import sys

import pytest
from token_xray import intended

LENGTHS = [2, 4, 3, 3]  # 1 + 3 + 2 + 2 = 8 targets


@pytest.mark.parametrize(
    ("got", "per_sequence"),
    [
        (lambda: intended.token_mean(LENGTHS), [1, 1, 1, 1]),
        (lambda: intended.sequence_mean(LENGTHS), [2, 2 / 3, 1, 1]),
        (lambda: intended.mean_of_microbatch_means(LENGTHS, 3), [2 / 3, 2 / 3, 2 / 3, 2]),
        (lambda: intended.mean_of_microbatch_means(LENGTHS, [[1, 2, 3], [0]]), [4, *[4 / 7] * 3]),
        (lambda: intended.first_microbatch_only(LENGTHS, 2), [1, 1, 0, 0]),
        (lambda: intended.per_rank_mean(LENGTHS, [0, 1, 0, 1], 2), [4 / 3, 0.8, 4 / 3, 0.8]),
        (lambda: intended.per_rank_mean(LENGTHS, lambda i: i % 2, 2), [4 / 3, 0.8, 4 / 3, 0.8]),
        (lambda: intended.with_multiplicity(LENGTHS, [2, 1, 1, 1]), [16 / 9, *[8 / 9] * 3]),
    ],
)
def test_supervised_forms_are_w_times_n(got, per_sequence):
    want = [pytest.approx([w] * (n - 1)) for w, n in zip(per_sequence, LENGTHS, strict=True)]
    assert got() == want


def test_a_masked_eos_has_no_weight():
    assert intended.labels_equal_to_pad_masked(LENGTHS) == [[0], [2, 2, 0], [2, 0], [2, 0]]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: intended.token_mean([3, 0]), ValueError, r"lengths\[1\] is 0"),
        (lambda: intended.token_mean([3.5]), TypeError, "list of integers"),
        (lambda: intended.token_mean([2**40]), ValueError, "too large"),
        (lambda: intended.per_rank_mean([3, 3], [0, 2], 2), ValueError, "rank from 0 to 1"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_needs_neither_torch_nor_transformers():
    program = (
        "import sys, token_xray.intended; from token_xray import Report;"
        "assert not {'torch', 'transformers', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_surrogates_lambda_goes_by_its_name_in_the_header():
    gamma = {"kind": "gamma", "k": {"positive": 0}, "lambda": {"positive": 5}}
    objective = intended.policy_gradient(surrogate=gamma, advantage={"scale": "none"})
    found = objective.weights([[math.log(2)], [0]], old_log_probs=[[0], [0]], rewards=[4, 0])
    assert found[0] == pytest.approx([math.exp(5 * (1 - 2))])


def test_forms_on_bare_lengths_refuse_what_does_not_match():
    for ratios in ([[1], [1]], [[1, 0], [1]]):
        with pytest.raises(ValueError, match="one positive ratio for each token"):
            intended.group_policy_gradient([2, 1], [2, 0], "grpo", ratios)
    with pytest.raises(ValueError, match="cannot have -1 tokens"):
        intended.dpo_sigmoid([-1], [1], [0], 0.1)
    assert intended.dpo_sigmoid([2], [0], [-1e4], 0.5) == ([[0.5, 0.5]], [[]])
