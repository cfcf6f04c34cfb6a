"""The rows of one update, in the form of a trainer's own dataset but with tracer ids."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch

from token_xray import _core
from token_xray._probes.special_ids import SpecialIds
from token_xray._support.arguments import integers
from token_xray._support.options import Options
from token_xray._trainers import resize_rows
from token_xray._trainers.collation import Collation
from token_xray._trainers.dataset_rows import IGNORED, Row, listed, parse, render
from token_xray._trainers.replay import WAY_ROUND, rows_per_update
from token_xray._trainers.replay_arguments import Changes

# Special ids below this stand for themselves in the probe.
_SMALL_ID = 128
# A collator may search for a response template, so this many tokens beside targets keep their ids.
_TEMPLATE_TOKENS = 8


# The source of the tracer ids: a batch for reading weights, or the recorder of a leak check.
_Ids = TypeVar("_Ids", _core.Batch, _core.LeakRecorder)


@dataclass
class TracedRows(Generic[_Ids]):
    rows: list[Any]
    batch: _Ids
    special: SpecialIds


def _stand_in_rows(collation: Collation) -> list[Any]:
    """For a trainer without a dataset: the first common form of rows that its collator takes."""
    ids = list(range(_SMALL_ID, _SMALL_ID + 4))
    uneven = (ids, ids[1:])
    labelled = [{"input_ids": i, "attention_mask": [1] * len(i), "labels": i} for i in uneven]
    padded = {"input_ids": [*ids, 0], "attention_mask": [1, 1, 1, 1, 0], "labels": [*ids, IGNORED]}
    forms: list[list[Any]] = [labelled, [{"input_ids": i} for i in uneven], list(uneven), [padded]]
    return next((rows for rows in forms if collation.error(rows, together=True) is None), labelled)


def _first_rows(trainer: Any, count: int, collation: Collation) -> list[Any]:
    dataset = trainer.train_dataset
    if dataset is None:
        return _stand_in_rows(collation)
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        return list(itertools.islice(dataset, count))
    return [dataset[i] for i in range(min(count, len(dataset)))]


def _special_ids(trainer: Any) -> tuple[set[int], int | None, int | None]:
    """Every special id that the trainer knows of, and its pad and EOS."""
    processor = vars(trainer).get("processing_class") or vars(trainer).get("tokenizer")
    tokenizers = [getattr(trainer.data_collator, "tokenizer", None), processor]
    tokenizers = [getattr(t, "tokenizer", t) for t in tokenizers if t is not None]
    config = [] if tokenizers else [getattr(trainer.model, "config", None)]

    def named(name: str) -> list[int]:
        values = [getattr(o, name, None) for o in (trainer.data_collator, *tokenizers, *config)]
        return [i for v in values for i in (v if isinstance(v, list) else [v]) if type(i) is int]

    pads, ends = named("pad_token_id"), named("eos_token_id")
    special = {*pads, *ends, *named("bos_token_id"), *named("all_special_ids")}
    for tokenizer in tokenizers:
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special |= {i for i, token in added.items() if token.special}
    return special, next(iter(pads), None), next(iter(ends), None)


def _has_prompts(rows: list[Row]) -> bool:
    return any(not t.scored for row in rows for document in row.documents for t in document[1:])


def _longest(rows: list[Row]) -> int:
    return max(len(row.tokens()) for row in rows)


class RowTemplates:
    """A trainer's first rows, which show the form of its data and which tokens are targets."""

    def __init__(self, operation: str, trainer: Any, changes: Changes) -> None:
        self._operation, self._changes = operation, changes
        self._count = rows_per_update(trainer)
        self._collation = Collation(trainer)
        special, self._pad, self._eos = _special_ids(trainer)
        given = _first_rows(trainer, self._count, self._collation)
        unused = () if getattr(trainer, "completion_only_loss", True) else ("completion_mask",)
        parsed = (parse(operation, row, self._pad, self._eos, unused) for row in given)
        self._templates = [row for row in parsed if row.documents]
        if not any(token.scored for row in self._templates for token in row.tokens()):
            raise ValueError(
                f"{operation}: the first {len(given)} training rows have no target at all. Check "
                "the dataset's labels and masks, and whether max_length cut every completion off."
            )
        for row in self._templates:
            for token in row.tokens():
                token.literal |= token.id in special
        if _has_prompts(self._templates):
            changes.add(
                "Took the targets from the labels and masks of the dataset's rows",
                "a wrong mask in the dataset itself",
            )
        self._collator_works = self._collation.error(given) is None
        self._added = self._collation.alone(self._templates[0].original, self._pad)
        self._collator_masks = not _has_prompts(self._templates) and self._take_collators_prompts()

    def traced(
        self,
        lengths: Iterable[int] | str | None,
        options: Options,
        make_batch: Callable[[_core.Layout], _Ids],
    ) -> TracedRows[_Ids]:
        """Rows of tracer ids, in the first form that the collator treats like the real rows."""
        error: Exception | None = None
        for rows, change, unchecked in self._candidates(lengths, options):
            traced = self._with_tracers(rows, options.seed, make_batch)
            error = self._collation.error(traced.rows) if self._collator_works else None
            if error is None and self._same_prompts(rows, traced.rows):
                self._changes.add(change, unchecked)
                return traced
        reason = f"{type(error).__name__}: {error}" if error else "it masks other tokens there"
        given = lengths is not None and not isinstance(lengths, str)
        advice = "Leave lengths out, so that the rows follow your dataset." if given else WAY_ROUND
        raise ValueError(
            f"{self._operation}: the collator cannot take rows of tracer ids ({reason}). {advice}"
        ) from error

    def may_join_documents(self) -> bool:
        """Whether the rows look like joined documents: an EOS inside one, or equal lengths."""
        documents = [document for row in self._templates for document in row.documents]
        blocks = len({len(document) for document in documents}) == 1
        return blocks or any(t.id == self._eos for document in documents for t in document[1:-1])

    def _take_collators_prompts(self) -> bool:
        """If the collator masks prompts that the rows do not mark, takes its labels as intended."""
        masks = [self._collation.alone(row.original, self._pad).labelled for row in self._templates]
        pairs = [(row, mask) for row, mask in zip(self._templates, masks, strict=True) if mask]
        seconds = [(t, mask) for row, mask in pairs for t in row.documents[0][1:2]]
        if all(mask[token.source] or token.id == self._eos for token, mask in seconds):
            return False
        for row, mask in pairs:
            for document in row.documents:
                for previous, token in itertools.pairwise(document):
                    closes = token.id == self._eos and previous.scored
                    token.scored = mask[token.source] or closes
        if not any(token.scored for row in self._templates for token in row.tokens()):
            raise ValueError(
                f"{self._operation}: the collator masks every token of the first rows."
            )
        self._changes.add(
            "Took the prompts from the collator's labels for single rows",
            "where the collator ends a prompt",
        )
        return True

    def _candidates(
        self, lengths: Iterable[int] | str | None, options: Options
    ) -> Iterator[tuple[list[Row], str, str | None]]:
        """Rows to try, each with what was changed to make them and what that leaves unchecked."""
        templates, operation = self._templates, self._operation
        prompts = integers(operation, "prompts", options.prompts)
        if lengths is not None and not isinstance(lengths, str):
            lengths = integers(operation, "lengths", lengths)
            options.layout(operation, lengths)
            first = templates[0].original
            packed = any(len(row.documents) > 1 for row in templates) or (
                isinstance(first, Mapping) and "seq_lengths" in first
            )
            if len(lengths) > self._count and not packed:
                raise ValueError(
                    f"{operation}: one update of this trainer takes {self._count} rows, but there "
                    f"are {len(lengths)} lengths. Give at most {self._count}."
                )
            rows = resize_rows.of_lengths(
                templates, lengths, prompts, min(self._count, len(lengths))
            )
            lost = _has_prompts(templates) and not prompts
            yield rows, "Made rows of the given lengths", "masked prompts" if lost else None
            return
        if lengths not in (None, "dataset"):
            raise ValueError(f"{operation}: lengths must be a list or 'dataset', not {lengths!r}.")
        if prompts:
            raise ValueError(f"{operation}: prompts need a list of lengths to go with them.")
        for keep_templates in (False, True)[: 1 + self._collator_masks]:
            if keep_templates:
                self._keep_response_templates()
            if lengths is None:
                change = "Gave the dataset's first rows tracer ids and short, uneven lengths"
                rows = resize_rows.uneven(templates, self._count)
                longest = _longest(templates)
                shorter = _longest(rows) < longest
                yield (
                    rows,
                    change,
                    f"rows of {longest} tokens, as in the dataset" if shorter else None,
                )
            yield templates, "Gave the dataset's first rows tracer ids", None

    def _keep_response_templates(self) -> None:
        for document in itertools.chain(*(row.documents for row in self._templates)):
            for i, token in enumerate(document):
                near = document[max(i - _TEMPLATE_TOKENS, 0) : i + _TEMPLATE_TOKENS + 1]
                token.literal |= not token.scored and any(other.scored for other in near)

    def _same_prompts(self, rows: list[Row], rendered: list[Any]) -> bool:
        for row, given in zip(rows, rendered, strict=True) if self._collator_masks else ():
            mask = self._collation.alone(given, self._pad).labelled
            if mask is None:
                return False
            firsts = {id(document[0]) for document in row.documents}
            for token, labelled in zip(row.tokens(), mask, strict=True):
                if not token.literal and id(token) not in firsts and token.scored != labelled:
                    return False
        return True

    def _with_tracers(
        self, rows: list[Row], seed: int, make_batch: Callable[[_core.Layout], _Ids]
    ) -> TracedRows[_Ids]:
        first, last = self._added.added_first, self._added.added_last
        tokens = [token for row in rows for token in row.tokens()]
        real = {token.id for token in tokens if token.literal}
        real |= self._collation.input_ids([render(row) for row in rows]) - {t.id for t in tokens}
        real |= {i for i in (self._pad, self._eos, first, last) if i is not None}
        keep_below = _SMALL_ID
        while True:
            special = SpecialIds(real, self._pad, self._eos, keep_below)
            batch = make_batch(self._layout(rows, special, seed))
            # A real id in the range of the tracers must be reserved too.
            if not (clashes := [i for i in special.moved if i < batch.vocab]):
                break
            keep_below = max(clashes) + 1
        tracers = iter(batch.sequences)
        return TracedRows([render(row, tracers) for row in rows], batch, special)

    def _layout(self, rows: list[Row], special: SpecialIds, seed: int) -> _core.Layout:
        first, last = self._added.added_first, self._added.added_last
        lengths, slots, scored = [], [], []
        for document in itertools.chain(*(row.documents for row in rows)):
            tokens = list(document)
            if first is not None:
                opening = replace(tokens[0], scored=all(token.scored for token in tokens[1:2]))
                tokens[:1] = [replace(tokens[0], id=first, literal=True), opening]
            if last is not None:
                tokens.append(replace(tokens[-1], id=last, literal=True, scored=True))
            lengths.append(len(tokens))
            slots += [special.slots[t.id] if t.literal else _core.TRACER for t in tokens]
            scored += [int(token.scored) for token in tokens]
        _core.require_lengths(self._operation, lengths)
        layout = _core.Layout()
        layout.lengths, layout.slots, layout.scored = lengths, slots, scored
        layout.adds_first, layout.adds_last = first is not None, last is not None
        layout.reserved, layout.seed = special.reserved, seed
        if self._pad is not None:
            layout.pad_id = special.slots[self._pad]
        return layout


def batch_checker(traced: TracedRows[_Ids]) -> Callable[[Any], Any]:
    """Translates a micro-batch's special ids, and refuses one that is not made of the rows."""
    vocab, reserved = traced.batch.vocab, traced.special.reserved
    pairs = {pair for ids in traced.batch.sequences for pair in itertools.pairwise(ids)}

    def checked(batch: Any) -> Any:
        batch = traced.special.translated_batch(batch)
        if isinstance(batch, Mapping) and isinstance(batch.get("input_ids"), torch.Tensor):
            ids = listed(batch["input_ids"].flatten())
            seen = [pair in pairs for pair in itertools.pairwise(ids) if min(pair) >= reserved]
            if max(ids) >= vocab or (len(seen) > len(traced.batch.sequences) and not any(seen)):
                raise ValueError(
                    "a batch holds ids that do not come from trainer.train_dataset, which is the "
                    "only data that a replay can replace"
                )
        return batch

    return checked
