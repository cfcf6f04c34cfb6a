"""Padded and packed batches on transformers' architectures, its Trainer and TRL's SFTTrainer."""

import importlib.metadata
from collections.abc import Sequence
from functools import partial
from typing import Any

import token_xray
from token_xray import _core
from token_xray._probes.word_tokenizer import tokenizer, words
from token_xray._results.leak_report import LeakReport
from token_xray._scenarios import Scenario, Skip
from token_xray._scenarios._parts import one_update, train

_LENGTHS = [5, 7, 4]
_ALL_EARLIER = [(1, 0), (2, 0), (2, 1)]


def _panel(
    report: LeakReport,
    cause: str = "",
    cells: Sequence[tuple[int, int]] | None = (),
    reach: int | None = None,
) -> _core.Panel:
    return _core.leak_panel(report, _core.LeakExpectation(cause, cells, reach))


def _require_packing() -> None:
    release = importlib.metadata.version("transformers")
    if tuple(map(int, release.split(".")[:2])) < (4, 54):
        raise Skip(f"transformers {release} separates packed documents in flash attention only")


def _config(model_type: str | None, **settings: Any) -> Any:
    from transformers import CONFIG_MAPPING

    if model_type is not None and model_type not in CONFIG_MAPPING:
        raise Skip(f"this transformers has no {model_type}")
    return None if model_type is None else CONFIG_MAPPING[model_type](**settings)


def _flattened(model: Any, sequences: list[list[int]], ones: bool = False, **inputs: Any) -> None:
    import torch
    from transformers import DataCollatorWithFlattening

    batch = DataCollatorWithFlattening()([{"input_ids": ids} for ids in sequences])
    if ones:
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    model(**batch, **inputs).loss.backward()


def _packed(
    cause: str = "", model_type: str | None = None, settings: Any = (), **inputs: Any
) -> _core.Panel:
    _require_packing()
    config = _config(model_type, **dict(settings))
    report = token_xray.leaks(partial(_flattened, **inputs), _LENGTHS, config)
    return _panel(report, cause, _ALL_EARLIER, 12) if cause else _panel(report)


def _padded(
    cause: str = "",
    model_type: str | None = None,
    settings: Any = (),
    side: str = "right",
    masked: bool = True,
) -> _core.Panel:
    from transformers import DataCollatorForSeq2Seq

    def step(model: Any, sequences: list[list[int]]) -> None:
        collator = DataCollatorForSeq2Seq(tokenizer(model.config.vocab_size, padding_side=side))
        batch = collator([{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in sequences])
        if not masked:
            del batch["attention_mask"]
        model(**batch, use_cache=False).loss.backward()

    return _panel(token_xray.leaks(step, _LENGTHS, _config(model_type, **dict(settings))), cause)


def _in_5_9(cause: str) -> str:
    """A fault of that release, which the current one has fixed."""
    return cause if importlib.metadata.version("transformers").startswith("5.9.") else ""


def _falcon() -> _core.Panel:
    return _packed(_in_5_9("boundaries-ignored"), "falcon", use_cache=False)


def _roformer() -> _core.Panel:
    return _padded(_in_5_9("non-causal"), "roformer", {"is_decoder": True})


def _trainer(use_cache: bool) -> _core.Panel:
    from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments

    def step(model: Any, sequences: list[list[int]]) -> None:
        rows = [{"input_ids": ids} for ids in sequences]
        with one_update(size=len(rows), steps=1) as common:
            args = TrainingArguments(**common, **({"use_cache": True} if use_cache else {}))
            train(Trainer(model, args, DataCollatorWithFlattening(), rows))

    if not hasattr(TrainingArguments, "use_cache"):
        raise Skip("this Trainer leaves use_cache to the model's config")
    report = token_xray.leaks(step, _LENGTHS)
    # The Trainer shuffles, so the cells are not known.
    return _panel(report, "cache-overrides-positions", None) if use_cache else _panel(report)


def _sft(cause: str = "", model_type: str | None = None, **settings: Any) -> _core.Panel:
    import datasets
    from trl import SFTConfig, SFTTrainer

    def step(model: Any, sequences: list[list[int]]) -> None:
        with one_update(size=len(sequences), steps=1) as common:
            trainer = SFTTrainer(
                model,
                SFTConfig(**common, **settings),
                train_dataset=datasets.Dataset.from_list([{"text": words(s)} for s in sequences]),
                processing_class=tokenizer(model.config.vocab_size),
            )
            train(trainer)

    _require_packing()
    report = token_xray.leaks(step, _LENGTHS, _config(model_type), adds_eos=True)
    return _panel(report, cause, None if cause else ())


def _scenario(name: str, title: str, measure: "partial[_core.Panel]") -> Scenario:
    needs = ["accelerate"] if measure.func is _trainer else ["trl"] if measure.func is _sft else []
    return Scenario(f"leak-{name}", title, measure, needs, _core.Section.LEAKS)


_uncached = partial(_packed, use_cache=False)
_STATE = "state-crosses-documents"
_MAMBA2 = {"chunk_size": 16}
_ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
_PACKING: dict[str, Any] = {"packing": True, "max_length": 20}

SCENARIOS = [
    _scenario("llama-left-padded", "Llama, padded on the left", partial(_padded, side="left")),
    _scenario(
        "llama-unmasked",
        "Llama, padded on the left without a mask",
        partial(_padded, "attended-padding", side="left", masked=False),
    ),
    _scenario("llama-packed", "Llama, packed, use_cache off", _uncached),
    _scenario(
        "llama-default-cache",
        "Llama, packed, use_cache at its default",
        partial(_packed, "cache-overrides-positions"),
    ),
    _scenario(
        "llama-all-ones-mask",
        "Llama, packed, all-ones mask",
        partial(_uncached, "mask-overrides-positions", ones=True),
    ),
    _scenario(
        "llama-eager-mask",
        "Llama, packed, mask kept under eager attention",
        partial(
            _uncached,
            "mask-overrides-positions",
            "llama",
            {"attn_implementation": "eager"},
            ones=True,
        ),
    ),
    _scenario("trainer-flattening", "Trainer, flattening collator", partial(_trainer, False)),
    _scenario(
        "trainer-cache", "Trainer, flattening collator, use_cache on", partial(_trainer, True)
    ),
    _scenario(
        "sft-padding-free",
        "SFTTrainer, padding-free",
        partial(_sft, padding_free=True, max_length=None),
    ),
    _scenario("sft-packed", "SFTTrainer, packed", partial(_sft, **_PACKING)),
    _scenario(
        "sft-wrapped",
        "SFTTrainer, packed with the wrapped strategy",
        partial(_sft, "no-boundaries", **_PACKING, packing_strategy="wrapped"),
    ),
    _scenario(
        "mixtral",
        "Mixtral, packed, with its router's loss",
        partial(_uncached, "", "mixtral", _ROUTED),
    ),
    _scenario(
        "mixtral-default-cache",
        "Mixtral, the same with use_cache at its default",
        partial(_packed, "cache-overrides-positions", "mixtral", _ROUTED),
    ),
    _scenario("mamba2-padded", "Mamba2, padded", partial(_padded, "", "mamba2", _MAMBA2)),
    _scenario("mamba2", "Mamba2, packed", partial(_uncached, _STATE, "mamba2", _MAMBA2)),
    _scenario("qwen3-next", "Qwen3-Next, packed", partial(_uncached, _STATE, "qwen3_next")),
    _scenario("qwen3.5", "Qwen3.5, packed", partial(_uncached, _STATE, "qwen3_5_text")),
    _scenario("falcon", "Falcon, packed", partial(_falcon)),
    _scenario("roformer", "RoFormer as a decoder, padded", partial(_roformer)),
    _scenario(
        "deepseek-v4",
        "DeepSeek V4, packed",
        partial(_uncached, "boundaries-ignored", "deepseek_v4"),
    ),
]
