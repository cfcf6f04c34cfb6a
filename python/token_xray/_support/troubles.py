"""What spoils a reading in Python alone. The core has the words for the rest."""

from token_xray import _core


def tied_embeddings() -> _core.Cause:
    return _core.Cause(
        "tied-embeddings",
        "the step tied the probe's head to its embedding, so their gradients cannot be told apart.",
        "leave the probe untied; tying does not change a token's weight.",
    )


def noisy_hidden_state() -> _core.Cause:
    return _core.Cause(
        "noisy-hidden-state",
        "the step added noise to the probe's hidden state or dropped parts of it, as NEFTune and "
        "hidden dropout do.",
        "turn that off for this test; it does not change a token's weight.",
    )


def undeclared_float16() -> _core.Cause:
    return _core.Cause(
        "undeclared-float16",
        "the step ran in float16, where the gradient of a probe made for another type underflows.",
        "pass dtype=torch.float16 or autocast=torch.float16.",
    )


def clipped_early() -> _core.Cause:
    return _core.Cause(
        "clipped-early",
        "the step clipped the gradient and then ran backward again, so whenever clipping is active "
        "the earlier micro-batches lose weight.",
        "clip once, after the last micro-batch.",
    )


def clipped_update() -> _core.Cause:
    return _core.Cause(
        "clipped",
        "clipping scaled the gradient, so the size of the update says nothing about the weights.",
        "pass clipping=True to judge their proportions, or turn clipping off.",
    )


def replaced_parameters() -> _core.Cause:
    return _core.Cause(
        "replaced-parameters",
        "the step put other tensors in the place of the probe's embedding or head, as FSDP does, "
        "so their change cannot be followed.",
        "measure the update without that wrapper, or the gradient alone with xray.",
    )


def foreign_id(largest: int, vocab: int, way: str = "call xray_trainer") -> str:
    return (
        f"token_xray: the step gave the probe id {largest}, but its ids are 0 to {vocab - 1}. Feed "
        f"it the given sequences, padded with id {_core.PAD_ID}. For a Trainer with a real "
        f"tokenizer, {way}."
    )
