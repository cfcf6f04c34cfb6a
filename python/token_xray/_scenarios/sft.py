"""TRL's SFTTrainer, from text, so that it tokenizes, adds EOS, masks and packs by itself."""

from functools import partial
from typing import Any

import token_xray
from token_xray import _core
from token_xray._probes.word_tokenizer import tokenizer, words
from token_xray._scenarios import Scenario
from token_xray._scenarios._parts import LENGTHS, one_update, token_mean_panel, train


def _measure(prompts: tuple[int, ...] = (), **settings: Any) -> _core.Panel:
    import datasets
    from trl import SFTConfig, SFTTrainer

    def step(model: Any, sequences: list[list[int]]) -> None:
        rows = [{"text": words(ids)} for ids in sequences]
        if prompts:
            rows = [
                {"prompt": words(ids[:prompt]), "completion": " " + words(ids[prompt:])}
                for ids, prompt in zip(sequences, prompts, strict=True)
            ]
        with one_update(size=2, steps=4) as common:
            trainer = SFTTrainer(
                model,
                SFTConfig(**common, **settings),
                train_dataset=datasets.Dataset.from_list(rows),
                processing_class=tokenizer(model.config.vocab_size),
            )
            train(trainer)

    return token_mean_panel(token_xray.xray(step, LENGTHS, prompts=prompts, adds_eos=True))


SCENARIOS = [
    Scenario(f"sft-{name}", f"SFTTrainer, {title}", partial(_measure, **settings), ("trl",))
    for name, title, settings in (
        ("padded", "padded", {}),
        ("padding-free", "padding-free", {"padding_free": True, "max_length": None}),
        ("packed", "packed", {"packing": True, "max_length": 20}),
        ("completion-only", "loss on completions only", {"prompts": (2, 5, 1, 3, 6, 2, 4, 3)}),
    )
]
