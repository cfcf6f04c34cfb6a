"""The examples of docs/python.md."""

import pytest
import torch
import transformers
from token_xray import intended, xray, xray_trainer, xray_updates
from torch.nn.utils.rnn import pad_sequence


def collate(sequences):
    labels = pad_sequence([torch.tensor(s) for s in sequences], True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def step(model, sequences):
    targets = sum(len(s) - 1 for s in sequences)
    for i in range(0, len(sequences), 2):
        model(**collate(sequences[i : i + 2]), num_items_in_batch=targets).loss.backward()


def test_every_token_weighs_the_same():
    xray(step, [5, 9, 3, 12]).assert_token_mean()


@pytest.fixture
def trainer(tmp_path):
    config = transformers.LlamaConfig(vocab_size=500, hidden_size=64, intermediate_size=8)
    args = transformers.TrainingArguments(tmp_path, gradient_accumulation_steps=2, use_cpu=True)
    rows = [list(range(200, 220))] * 16
    return transformers.Trainer(transformers.LlamaForCausalLM(config), args, collate, rows)


def test_my_trainer(trainer):
    xray_trainer(trainer).assert_token_mean()


def test_other_objectives_and_architectures():
    def mean_of_means(model, sequences):
        for micro in (sequences[:2], sequences[2:]):
            (model(**collate(micro)).loss / 2).backward()

    lengths = [5, 9, 3, 12]
    report = xray(mean_of_means, lengths, config=transformers.Qwen3Config())
    report.assert_weights(intended.mean_of_microbatch_means(lengths, 2))
    assert report.check_token_mean().causes[0].id == "microbatch-mean"


def test_each_update():
    def loop(model, sequences):
        optimizer = torch.optim.AdamW(model.parameters())
        for i in range(0, len(sequences), 4):
            step(model, sequences[i : i + 4])
            optimizer.step()
            optimizer.zero_grad()

    first, second = xray_updates(loop, [5, 9, 3, 12, 7, 4])
    first.assert_token_mean()
    second.assert_token_mean()
