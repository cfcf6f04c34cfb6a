"""Unmodified trainers, which see only the folder that `plan` made."""

import os
import subprocess

import pytest


def trl_sft(plan, folder, *options):
    command = f"""trl sft --model_name_or_path {plan.folder} --dataset_name {plan.folder}
        --per_device_train_batch_size 2 --gradient_accumulation_steps 4 --max_steps 1
        --learning_rate 1e-3 --output_dir {folder}/trained --use_cpu --report_to none"""
    offline = {"HF_HOME": f"{folder}/cache", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [*command.split(), *options], env=os.environ | offline, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return plan.panel(folder / "trained", "--lr", 1e-3)


def test_trl_sft_passes_with_its_default_optimizer_and_clipping(plan, tmp_path):
    panel = trl_sft(plan, tmp_path)
    assert (panel["verdict"], panel["scaleKnown"]) == ("pass", True)
    assert panel["flat"] == pytest.approx([1] * 48, rel=2e-2)


def test_trl_sft_fails_where_it_truncates(plan, tmp_path):
    panel = trl_sft(plan, tmp_path, "--max_length", "8", "--bf16", "false")
    assert panel["cause"] == "truncated"
    kept = [t < 7 for targets in plan.targets for t in range(targets)]
    assert panel["flat"] == pytest.approx([48 / sum(kept) * k for k in kept], abs=1e-5)


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
def test_mlx(plan, tmp_path, optimizer):
    """MLX's own LLaMA, loader, optimizers and writer, in a loop of ours."""
    import mlx.core as mx
    import mlx.nn as nn
    import mlx.optimizers
    import mlx_lm

    def trained(divisor, **settings):
        def loss(model):
            total = 0
            for row in map(mx.array, plan.rows):
                logits = model(row[None, :-1])
                total += nn.losses.cross_entropy(logits[0], row[1:]).sum() / divisor(row)
            return total

        model, _ = mlx_lm.load(str(plan.folder))
        _, gradients = nn.value_and_grad(model, loss)(model)
        getattr(mlx.optimizers, optimizer)(0.01, **settings).update(model, gradients)
        model.save_weights(str(tmp_path / "model.safetensors"))
        return plan.panel(tmp_path, "--lr", 0.01)

    mx.disable_compile()
    settings = {"bias_correction": True} if optimizer == "AdamW" else {"momentum": 0.9}
    right = trained(lambda row: 48, **settings)
    assert (right["verdict"], right["scaleKnown"]) == ("pass", True)
    assert right["flat"] == pytest.approx([1] * 48, rel=1e-5)
    wrong = trained(lambda row: 8 * (len(row) - 1), **settings)
    assert wrong["cause"] == "sequence-mean"
    assert wrong["flat"] == pytest.approx(plan.mean_of_means(1), rel=1e-5)
    # By default MLX's Adam has no bias correction, so its first step is not lr in size.
    default = trained(lambda row: 48)
    assert (default["verdict"], default["scaleKnown"]) == (
        ("pass", True) if optimizer == "SGD" else ("no reading", False)
    )


def test_the_trainer_of_mlx_lm_trains_on_one_pad_in_each_row(plan, tmp_path):
    import mlx.core as mx
    import mlx.optimizers
    import mlx_lm
    from mlx_lm.tuner import datasets, trainer

    mx.disable_compile()
    model, tokenizer = mlx_lm.load(str(plan.folder))
    rows = datasets.CacheDataset(datasets.TextDataset(plan.records, tokenizer))
    saved = tmp_path / "model.safetensors"
    settings = trainer.TrainingArgs(batch_size=8, iters=1, adapter_file=str(saved))
    trainer.train(model, mlx.optimizers.SGD(0.01), rows, args=settings)
    panel = plan.panel(saved, "--lr", 0.01)
    assert panel["cause"] == "padding-targets"
    assert panel["flat"] == pytest.approx([48 / 56] * 48, rel=1e-5)

    # Without the probe: the library's own count of the targets in these rows.
    batch = next(trainer.iterate_batches(rows, 8, settings.max_seq_length))
    _, count = trainer.default_loss(lambda ids: mx.zeros((*ids.shape, 100)), *batch)
    assert count.item() == sum(plan.targets) + len(plan.rows)
