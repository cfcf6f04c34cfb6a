"""A tokenizer for the probe, for trainers that take text and not ids."""

from typing import Any

from token_xray import _core


def words(ids: list[int]) -> str:
    """Text that `tokenizer` turns into these ids."""
    return " ".join(f"t{i}" for i in ids)


def tokenizer(vocab: int, **settings: Any) -> Any:
    """A real fast tokenizer with one word for each of the probe's ids."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = {_core.PAD_ID: "<pad>", _core.BOS_ID: "<s>", _core.EOS_ID: "</s>"}
    ids = {special.get(i, words([i])): i for i in range(vocab)}
    backend = Tokenizer(models.WordLevel(ids, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    defaults = {
        "pad_token": "<pad>",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    return PreTrainedTokenizerFast(tokenizer_object=backend, **(defaults | settings))
