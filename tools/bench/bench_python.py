"""token_xray: the default batch, a Trainer replay and 100,000 tokens, all after imports."""

import resource
import statistics
import tempfile
import timeit
from collections.abc import Callable
from typing import Any

import torch
import transformers
from token_xray import xray, xray_trainer
from torch.nn.utils.rnn import pad_sequence


def collate(sequences: list[list[int]]) -> dict[str, torch.Tensor]:
    labels = pad_sequence([torch.tensor(s) for s in sequences], True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def step(model: Any, sequences: list[list[int]]) -> None:
    targets = sum(len(s) - 1 for s in sequences)
    for i in range(0, len(sequences), 2):
        model(**collate(sequences[i : i + 2]), num_items_in_batch=targets).loss.backward()


def seconds(work: Callable[[], object], repeats: int) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=repeats))


def show(what: str, value: float, unit: str, target: str) -> None:
    print(f"  {what:<60} {value:9.3g} {unit:<6} target: {target}", flush=True)


def main() -> None:
    xray(step)
    default = seconds(lambda: xray(step).assert_token_mean(), 9)
    show("default batch", 1000 * default, "ms", "under 50")

    lengths = [400, 1600, 700, 1300] * 25
    long = seconds(lambda: xray(step, lengths).assert_token_mean(), 1)
    show("100,000 tokens, two sequences at a time", long, "s", "under 10")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    show("peak memory, imports included", peak, "GB", "under 1.5")

    # Only the config is read, so the full-size weights need not exist.
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=4,
            use_cpu=True,
            place_model_on_device=False,
        )
        trainer = transformers.Trainer(model, args, collate, [list(range(500, 600))] * 8)
        replay = seconds(lambda: xray_trainer(trainer).assert_token_mean(), 1)
    show("first replay of a Trainer with a 7B LLaMA", replay, "s", "under 2")


if __name__ == "__main__":
    main()
