"""Runs verl's own KL penalty, advantages and ppo_loss on the probe. See test_real_losses.py.

The packages in STUBBED are not installed. verl imports them for its workers and servers, so empty
modules stand in for them, and any call of those fails once the imports are over.
"""

import dataclasses
import importlib.machinery
import sys
import types

import datasets  # noqa: F401  (It must look for PIL before the stubs exist, as must peft.)
import numpy as np
import peft  # noqa: F401
import pytest
import torch
from token_xray import intended, rollout_groups, xray_samples

STUBBED = {"ray", "torchdata", "PIL", "cachetools", "fastapi", "uvicorn"}
importing = True


class Stub(type):
    """A class, so that it can be inherited from, that also serves as a decorator."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Stub(name, (), {})

    def __call__(cls, *args, **kwargs):
        assert importing, f"the loss code called the stub {cls.__name__}"
        return args[0] if args and callable(args[0]) else cls


class StubImporter:
    def find_spec(self, name, path=None, target=None):
        stubbed = name.partition(".")[0] in STUBBED
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if stubbed else None

    def create_module(self, spec):
        return types.ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = Stub(module.__name__, (), {}).__getattr__


sys.meta_path.append(StubImporter())
from tensordict import TensorDict  # noqa: E402
from verl import DataProto  # noqa: E402
from verl.trainer.config import AlgoConfig, KLControlConfig  # noqa: E402
from verl.trainer.ppo import core_algos, ray_trainer  # noqa: E402
from verl.utils import tensordict_utils  # noqa: E402
from verl.workers.config import ActorConfig, PolicyLossConfig  # noqa: E402
from verl.workers.utils.losses import ppo_loss  # noqa: E402

importing = False
ALGORITHM = {"adv_estimator", "norm_adv_by_std_in_grpo", "use_kl_in_reward", "kl_ctrl"}


def configs(settings):
    algorithm = {"adv_estimator": "grpo"} | {n: v for n, v in settings.items() if n in ALGORITHM}
    algorithm["kl_ctrl"] = KLControlConfig(**algorithm.get("kl_ctrl", {}))
    actor = {n: v for n, v in settings.items() if n not in ALGORITHM}
    actor["policy_loss"] = PolicyLossConfig(**actor.get("policy_loss", {}))
    required = {"strategy": "fsdp", "rollout_n": 4, "use_dynamic_bsz": True}
    return ActorConfig(**required, **actor), AlgoConfig(**algorithm)


def as_dict(config):
    """Without Hydra's key, and the filter, which chooses the batch and is no part of the loss."""

    def kept(items):
        return {name: value for name, value in items if name not in ("_target_", "filter_groups")}

    return dataclasses.asdict(config, dict_factory=kept)


def padded(rows, dtype=torch.float64, side="right"):
    tensors = [torch.tensor(row, dtype=dtype) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side=side)


def with_advantages(rows, algorithm):
    prompts = padded([row.prompt for row in rows], torch.long, "left")
    responses = padded([row.completion for row in rows], torch.long)
    scores = padded([[0] * (len(row.completion) - 1) + [row.reward] for row in rows])
    data = DataProto.from_dict(
        {
            "prompts": prompts,
            "responses": responses,
            "attention_mask": (torch.cat([prompts, responses], 1) != 0).long(),
            "response_mask": (responses != 0).long(),
            "old_log_probs": padded([row.old_log_probs for row in rows]),
            "ref_log_prob": padded([row.reference_log_probs for row in rows]),
            "token_level_scores": scores,
            "token_level_rewards": scores.clone(),
        },
        {"uid": np.array([str(row.group) for row in rows], dtype=object)},
    )
    if algorithm.use_kl_in_reward:
        control = core_algos.get_kl_controller(algorithm.kl_ctrl)
        data, _ = ray_trainer.apply_kl_penalty(data, control, algorithm.kl_penalty)
    scaled = algorithm.norm_adv_by_std_in_grpo
    return ray_trainer.compute_advantage(
        data, algorithm.adv_estimator, norm_adv_by_std_in_grpo=scaled, config=algorithm
    ).batch


def measured(settings, objective=None):
    """One update in two uneven micro-batches, as verl's model engine runs it."""
    actor, algorithm = configs(settings)

    def log_probs(model, row):
        ids = torch.tensor(row.ids)
        return model(ids[None]).logits[0].log_softmax(-1).gather(1, ids.roll(-1)[:, None])[:, 0]

    def step(model, samples):
        batch = with_advantages(samples.rows, algorithm)
        counts = {"batch_num_tokens": int(batch["response_mask"].sum()), "dp_size": 1}
        for part in (slice(3), slice(3, None)):
            data = TensorDict(batch[part].to_dict(), batch[part].batch_size)
            tensordict_utils.assign_non_tensor(data, global_batch_size=len(batch), **counts)
            output = torch.cat([log_probs(model, row) for row in samples.rows[part]])
            ppo_loss(actor, {"log_probs": output}, data)[0].backward()

    batch = rollout_groups(objective or intended.verl(**settings), off_policy=True)
    return xray_samples(step, batch)


def main(release):
    kl = {"use_kl_loss": True, "kl_loss_coef": 0.3}
    modes = ["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
    cases = [
        {"policy_loss": {"loss_mode": loss}, "loss_agg_mode": mode, "loss_scale_factor": 16, **kl}
        for loss in ("vanilla", "gspo", "sapo", "cispo", "gpg")
        for mode in modes + ["token-sum"] * (release >= "0.9")
    ]
    estimators = ["k1", "abs", "mse"] + ["k3+"] * (release >= "0.8")
    cases += [{"kl_loss_type": name, **kl} for name in estimators]
    cases += [
        {},
        {"use_kl_loss": True},
        {"use_kl_loss": False, "kl_loss_coef": 0.3},
        {"use_kl_in_reward": True, "kl_ctrl": {"kl_coef": 0.3, "horizon": 5}},
        {"clip_ratio": 0.3},
        {"clip_ratio": 0.3, "clip_ratio_high": None},
        {"clip_ratio_low": 0.1, "clip_ratio_high": 0.28, "clip_ratio_c": 10.0},
        {"clip_ratio_c": 1.1},
        {"policy_loss": {"loss_mode": "sapo", "kl_cov_ratio": 0.5}, "tau_pos": 2.0, "tau_neg": 3.0},
        {"norm_adv_by_std_in_grpo": False},
        {"adv_estimator": "rloo"},
        {"adv_estimator": "rloo_vectorized"},
    ]
    for settings in cases:
        verdict = measured(settings).check_weights()
        assert verdict.passed, f"{settings}\n{verdict.message}"
    if release >= "0.8":
        in_float32 = {"adv_estimator": "grpo_vectorized", "norm_adv_by_std_in_grpo": False}
        measured(in_float32).assert_weights(tol=1e-6)

    # The preset of a release whose GSPO differs must not fit.
    other = intended.verl(loss_mode="gspo", version="0.8.0" if release >= "0.9.1" else "0.9.1")
    verdict = measured({"policy_loss": {"loss_mode": "gspo"}}, other).check_weights()
    assert verdict.outcome == "fail", verdict.message

    # Every default of the loss is accepted, and only the critic's estimator is not.
    actor, algorithm = configs({})
    intended.verl(policy_loss=as_dict(actor.policy_loss))
    intended.verl(**as_dict(algorithm))
    with pytest.raises(ValueError, match='adv_estimator "gae"'):
        intended.verl(adv_estimator=AlgoConfig().adv_estimator)
    print(f"verl {release}: {len(cases)} settings agree")


if __name__ == "__main__":
    main(sys.argv[1])
