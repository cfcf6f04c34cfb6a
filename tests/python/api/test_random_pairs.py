"""Seeded pairs of a right and a wrong step. TOKEN_XRAY_PAIRS=2000 makes this the long run."""

import os
import random
from collections import Counter
from dataclasses import dataclass, replace

import torch
from token_xray import measure_update, xray
from torch.nn.utils.rnn import pad_sequence

FAULTS = [
    *("clip inside", "clip before unscaling", "clip after the step", "clip per parameter"),
    *("leftover", "head's factor", "head not stepped", "ascent", "dropped", "repeated"),
    *("factor", "micro-batch's factor"),
]
TYPES = [
    {},
    *({"dtype": dtype} for dtype in (torch.float32, torch.bfloat16, torch.float16)),
    *({"autocast": dtype} for dtype in (torch.bfloat16, torch.float16)),
]


@dataclass
class Step:
    lengths: list
    options: dict
    micro_batch: int
    loss_scale: int
    limit: float
    clips_by_hand: bool
    two_optimizers: bool
    as_update: bool
    adam: bool
    fault: str = ""
    factor: float = 1

    def clip(self, parameters):
        if not self.clips_by_hand:
            torch.nn.utils.clip_grad_norm_(parameters, self.limit)
            return
        norm = float(torch.stack([p.grad.double().norm() for p in parameters]).norm())
        for parameter in parameters if norm > self.limit else ():
            parameter.grad = parameter.grad * (self.limit / norm)

    def __call__(self, model, sequences):
        fault = self.fault
        both = embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
        sequences = {"dropped": sequences[:-1], "repeated": [*sequences, sequences[0]]}.get(
            fault, sequences
        )
        targets = sum(len(ids) - 1 for ids in sequences)

        def backward(start):
            rows = map(torch.tensor, sequences[start : start + self.micro_batch])
            labels = pad_sequence(list(rows), True, padding_value=-100)
            loss = model(labels.clamp(min=0), labels=labels, num_items_in_batch=targets).loss
            factor = self.factor if fault == "factor" or start == 0 else 1
            (loss * self.loss_scale * factor).backward()

        for start in range(0, len(sequences), self.micro_batch):
            backward(start)
            if fault == "clip inside":
                self.clip(both)
        if fault == "clip before unscaling":
            self.clip(both)
        for parameter in both:
            parameter.grad /= self.loss_scale
        if fault == "head's factor":
            head.grad *= 1.5
        for parameter in both if fault == "clip per parameter" else ():
            self.clip([parameter])
        if not fault.startswith("clip"):
            self.clip(both)
        groups = [[embedding], [head]] if self.two_optimizers else [both]
        for group in [[embedding]] if fault == "head not stepped" else groups:
            kind = torch.optim.AdamW if self.adam else torch.optim.SGD
            kind(group, lr=1, maximize=fault == "ascent").step()
        if fault == "clip after the step":
            self.clip(both)
        model.zero_grad()
        if fault == "leftover":
            backward(0)

    def verdict(self):
        if self.as_update:
            return measure_update(self, self.lengths, **self.options).check_update()
        return xray(self, self.lengths, **self.options).check_token_mean()


def right_step(draw):
    types, as_update = draw.choice(TYPES), draw.random() < 0.25
    # Float16 cannot hold a gradient of much less than 0.1.
    least = -1 if types == {"dtype": torch.float16} else -5
    return Step(
        lengths=[draw.randint(2, 15) for _ in range(draw.randint(3, 6))],
        options={**types, "seed": draw.getrandbits(32)},
        micro_batch=draw.randint(1, 2),
        loss_scale=draw.choice([1, 256, 1024]),
        limit=10 ** draw.uniform(least, 1),
        clips_by_hand=draw.random() < 0.5,
        two_optimizers=draw.random() < 0.3,
        as_update=as_update,
        adam=not as_update and draw.random() < 0.5,
    )


def with_fault(step, draw):
    fault = draw.choice(FAULTS)
    if fault == "clip before unscaling":
        return replace(step, fault=fault, loss_scale=256)
    if fault in ("factor", "micro-batch's factor"):
        return replace(step, fault=fault, factor=1 + 0.002 * 100 ** draw.random())
    return replace(step, fault=fault)


def test_right_steps_pass_and_wrong_ones_do_not():
    outcomes, mistakes = Counter(), []
    for seed in range(int(os.environ.get("TOKEN_XRAY_PAIRS", 80))):
        draw = random.Random(seed)
        right = right_step(draw)
        for step in (right, with_fault(right, draw)):
            verdict = step.verdict()
            outcomes[step.fault or "none", verdict.outcome] += 1
            if verdict.passed != (not step.fault):
                mistakes.append(f"seed {seed}: {step}\n{verdict.message}")
    print(
        *(f"{fault}: {count} {outcome}" for (fault, outcome), count in sorted(outcomes.items())),
        sep="\n",
    )
    assert not mistakes, "\n\n".join(mistakes)
    assert {fault for fault, _ in outcomes} == {"none", *FAULTS}
