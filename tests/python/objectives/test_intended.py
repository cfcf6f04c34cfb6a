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
