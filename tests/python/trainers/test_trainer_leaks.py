from itertools import permutations

import datasets
import peft
import pytest
import torch
import transformers
import trl
from token_xray import leaks
from token_xray._probes.word_tokenizer import tokenizer, words
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorWithFlattening

LENGTHS = [5, 7, 4]
EOS = 40_000


def cause_of(found):
    return next((cause.id for cause in found.check_no_leak().causes), "")


def small(config_class=transformers.Qwen3Config, **settings):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = config_class(vocab_size=EOS + 1, eos_token_id=EOS, **sizes, **heads, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.fixture
def make_trainer(tmp_path):
    def make(collator=None, size=3, **settings):
        args = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=size, use_cpu=True, **settings
        )
        rows = [{"input_ids": [*range(1000, 1000 + n), EOS]} for n in LENGTHS * 2]
        return transformers.Trainer(small(), args, collator or DataCollatorWithFlattening(), rows)

    return make


@pytest.fixture
def trainer(make_trainer):
    return make_trainer(gradient_accumulation_steps=2)


def test_my_trainer(trainer):
    leaks(trainer).assert_no_leak()


def test_only_blind_spots_that_could_hide_a_leak_are_listed(make_trainer):
    trainer = make_trainer(size=64, auto_find_batch_size=True)
    found = leaks(trainer)
    assert sum(found.lengths) > 256
    assert found.assert_no_leak().blind_spots == []
    trainer.train_dataset[0]["input_ids"][2] = EOS
    trainer.model.lm_head.register_forward_hook(lambda *_: None)
    joined, hooks = leaks(trainer, LENGTHS).assert_no_leak().blind_spots
    assert "the dataset joined" in joined
    assert "hooks" in hooks


def test_a_trainer_is_replayed_with_its_settings_and_left_alone(make_trainer, tmp_path):
    trainer = make_trainer(use_cache=True)
    found = leaks(trainer, LENGTHS)
    assert (cause_of(found), found.lengths) == ("cache-overrides-positions", LENGTHS)
    assert sum(found.matrix[i][j] != 0 for i, j in permutations(range(3), 2)) == 3
    assert all(parameter.grad is None for parameter in trainer.model.parameters())
    assert not list(tmp_path.iterdir())
    leaks(trainer, documents_attend=True).assert_no_leak()
    leaks(make_trainer(use_cache=True, gradient_checkpointing=True)).assert_no_leak()
    mamba = transformers.MambaConfig()
    assert cause_of(leaks(make_trainer(), config=mamba)) == "state-crosses-documents"
    with pytest.raises(TypeError, match="adds_bos is no option here"):
        leaks(trainer, adds_bos=True)


@pytest.mark.parametrize("masked", [True, False])
def test_a_collator_that_adds_a_bos_and_pads_on_the_left_with_eos(make_trainer, masked):
    def collator(rows):
        labels = [torch.tensor([39_999, *row["input_ids"]]) for row in rows]
        labels = pad_sequence(labels, True, -100, "left")
        mask = {"attention_mask": labels >= 0} if masked else {}
        return {"input_ids": labels.masked_fill(labels < 0, EOS), "labels": labels, **mask}

    assert cause_of(leaks(make_trainer(collator))) == ("" if masked else "attended-padding")


def test_a_trainer_with_one_row_to_an_update_is_still_checked(make_trainer):
    assert len(leaks(make_trainer(size=1)).lengths) == 1
    with pytest.raises(ValueError, match="at least two"):
        leaks(make_trainer(size=1), [5])


@pytest.mark.parametrize(
    "settings", [{"packing": True, "max_length": 20}, {"padding_free": True, "max_length": None}]
)
def test_an_sft_trainer_with_lora(settings, tmp_path):
    texts = [{"text": words(list(range(200, 200 + n)))} for n in LENGTHS * 2]
    trainer = trl.SFTTrainer(
        small(),
        trl.SFTConfig(tmp_path, use_cpu=True, per_device_train_batch_size=2, **settings),
        train_dataset=datasets.Dataset.from_list(texts),
        processing_class=tokenizer(300),
        peft_config=peft.LoraConfig(target_modules=["q_proj"]),
    )
    verdict = leaks(trainer).assert_no_leak()
    assert not any("faults of packing" in spot for spot in verdict.blind_spots)
    found = leaks(trainer, config=transformers.MambaConfig())
    assert cause_of(found) == "state-crosses-documents"
    assert "fused kernel" in found.notes[-1]
