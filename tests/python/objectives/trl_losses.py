"""Runs TRL's own GRPO, RLOO and DPO trainers on the probe. See test_real_losses.py."""

import sys

import torch
import trl
from datasets import Dataset
from token_xray import intended, rollout_groups, xray_samples, xray_trainer
from token_xray._probes.word_tokenizer import tokenizer, words
from token_xray._scenarios._parts import one_update, train
from token_xray._scenarios._trl_trainers import dpo_trainer, grpo_trainer
from token_xray._trainers.trl_replay import make_callable_by_trl, standing_in

GRPO = [
    {"loss_type": "cispo"},
    {"loss_type": "vespo", "vespo_k_pos": 1.0, "vespo_lambda_neg": 0.0},
    {"loss_type": "sapo", "sapo_temperature_neg": 2.0, "scale_rewards": "batch"},
    {"loss_type": "luspo", "importance_sampling_level": "sequence"},
    {"loss_type": "dr_grpo", "max_completion_length": 20, "scale_rewards": False, "delta": 1.1},
    {"loss_type": "bnpo", "delta": 1.2, "beta": 0.1},
    {"importance_sampling_level": "sequence", "beta": 0.1, "use_bias_correction_kl": True},
    {"mask_truncated_completions": True, "epsilon_high": 0.28, "delta": 2.0},
    {"steps_per_generation": 8},
]
RLOO = [
    {"reward_clip_range": (-1, 1), "reward_weights": [2.0], "beta": 0.2},
    {"normalize_advantages": True, "mask_truncated_completions": True, "epsilon_high": 0.28},
]
DPO = [
    {"loss_type": ["sft"], "beta": 0},
    {"loss_type": ["ipo", "hinge"], "f_divergence_type": "forward_kl", "loss_weights": [0.5, 2]},
    {"loss_type": ["ipo", "robust"], "f_divergence_type": "js_divergence", "label_smoothing": 0.6},
    {"loss_type": ["sigmoid", "apo_down", "nca_pair", "sppo_hard", "discopop"], "ld_alpha": 0.5},
]


def grpo(settings, **objective):
    """The preset gets only the settings that the config gets, so its defaults are tested too."""
    given = {name: value for name, value in settings.items() if name != "steps_per_generation"}
    with grpo_trainer(num_iterations=2, **settings) as trainer:
        return xray_trainer(trainer, objective=intended.trl_grpo(**given, **objective))


def dpo(settings):
    with dpo_trainer(size=4, steps=1, **settings) as trainer:
        return xray_trainer(trainer)


def rloo(settings):
    """Only generation and the reward function are scripted."""

    def step(model, samples):
        generating = False

        def generate(input_ids, **_):
            nonlocal generating
            generating = True
            rows = [torch.tensor(row.completion) for row in samples.rows]
            return torch.cat([input_ids, torch.nn.utils.rnn.pad_sequence(rows, True)], 1)

        def reward(**_):
            nonlocal generating
            generating = False
            return [row.reward for row in samples.rows]

        with one_update(4, 2) as common:
            # With a KL term, the constructor would load the reference from the model's path.
            fixed = {"num_generations": 4, "shuffle_dataset": False, "beta": 0.0}
            prompts = [{"prompt": words(row.prompt)} for row in samples.rows[::4]]
            trainer = trl.RLOOTrainer(
                model,
                reward,
                trl.RLOOConfig(**common | settings | fixed),
                train_dataset=Dataset.from_list(prompts),
                processing_class=tokenizer(model.config.vocab_size),
            )
            trainer.beta = settings.get("beta", trl.RLOOConfig.beta)
            for frozen in (samples.reference, samples.old_policy):
                make_callable_by_trl(frozen, temperature=1.0)
            trainer.ref_model, model.generate = samples.reference, generate
            with standing_in(model, lambda: samples.old_policy if generating else None):
                train(trainer)

    batch = rollout_groups(intended.trl_rloo(**settings), off_policy=True, prompts=3)
    return xray_samples(step, batch, dtype=torch.float32)


def main(release):
    assert trl.__version__ == release
    numbers = tuple(map(int, release.split(".")))
    runs = [(GRPO, lambda settings: grpo(settings, version=release)), (RLOO, rloo), (DPO, dpo)]
    for cases, measure in runs:
        for settings in cases:
            verdict = measure(settings).check_weights()
            assert verdict.passed, f"{settings}\n{verdict.message}"

    # By default the installed release's cap is followed, and named where it is not 5.
    with grpo_trainer(loss_type="cispo") as trainer:
        passed = xray_trainer(trainer).assert_weights()
        version = "1.9.0" if numbers >= (1, 20) else "1.20.0"
        other = xray_trainer(trainer, objective=intended.trl_grpo("cispo", version=version))
    assert other.check_weights().causes[0].id == "other-release"
    for message in (passed.message, other.check_weights().message):
        assert numbers >= (1, 20) or "default cap is epsilon, here 0.2" in message, message

    # By default a fault of the installed release is still a fault.
    causes = [cause.id for cause in grpo({"steps_per_generation": 8}).check_weights().causes]
    assert causes == (["generation-tokens"] if numbers < (1, 9, 1) else []), causes
    print(f"TRL {release}: {len(GRPO + RLOO + DPO)} settings agree")


if __name__ == "__main__":
    main(sys.argv[1])
