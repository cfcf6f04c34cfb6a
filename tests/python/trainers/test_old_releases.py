"""Two releases of transformers with known faults, each in an environment of its own."""

import json
import subprocess

import pytest

LENGTHS = [5, 9, 3, 12, 7, 4, 10, 6]


def panels(*arguments):
    """The panels that the command writes to the file after its first argument, by id."""
    subprocess.run(["token-xray", *arguments], check=True)
    export = json.loads(arguments[1].read_text())
    return {panel["id"]: panel for panel in export["aggregation"]["panels"]}


def test_4_45_takes_a_mean_of_microbatch_means(side_environment, tmp_path):
    python = side_environment("transformers==4.45.2", "accelerate==1.0.1")
    (panel,) = panels("legacy-ga", tmp_path / "out.json", "--python", python).values()
    assert (panel["kind"], panel["verdict"]) == ("real", "fail")
    assert panel["versions"]["transformers"] == "4.45.2"
    assert panel["causes"][0]["id"] == "microbatch-mean"
    (groups,) = panel["split"]
    assert len(groups) == 4
    for group in groups:
        want = 48 / (4 * sum(LENGTHS[i] - 1 for i in group))
        for i in group:
            assert panel["measured"][i] == pytest.approx([want] * (LENGTHS[i] - 1), rel=1e-5)


def test_5_9_counts_first_labels_and_loses_the_count_in_two_losses(side_environment, tmp_path):
    python = side_environment("transformers==5.9.0", "accelerate==1.13.0")
    found = panels("export", tmp_path / "out.json", "--only", "trainer-*", "--python", python)
    for name in ("trainer-one-batch", "trainer-accumulation"):
        assert found[name]["versions"]["transformers"] == "5.9.0"
        assert found[name]["causes"][0]["id"] == "count-before-shift"
        assert found[name]["measured"] == [
            pytest.approx([48 / 56] * (n - 1), 1e-5) for n in LENGTHS
        ]
    for name in ("trainer-label-smoothing", "trainer-mamba"):
        assert found[name]["causes"][0]["id"] == "microbatch-sum"
        assert sum(map(sum, found[name]["measured"])) == pytest.approx(4 * 48, rel=1e-5)
    assert found["trainer-left-padding"]["verdict"] == "pass"


def test_5_9_leaks_in_falcon_and_roformer_too(side_environment):
    python = side_environment("transformers==5.9.0", "accelerate==1.13.0")
    command = [python, "-m", "token_xray", "report", "--json", "--only", "leak-[flmqr]*"]
    found = {p["id"]: p for p in json.loads(subprocess.check_output(command))["leak"]["panels"]}
    assert found["leak-llama-packed"]["maxLeak"] == 0
    for name in ("llama-default-cache", "llama-all-ones-mask", "mamba2", "qwen3-next", "falcon"):
        assert found[f"leak-{name}"]["maxLeak"] > 0
    assert min(found["leak-roformer"]["future"]) > 0


REPLAY = """
import transformers, token_xray
def collate(rows):
    import torch
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(r) for r in rows], batch_first=True)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=24, n_layer=1))
args = transformers.TrainingArguments(
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=4, report_to=[])
trainer = transformers.Trainer(model, args, collate, [list(range(200, 220))] * 8)
print(token_xray.xray_trainer(trainer).check_token_mean().causes[0].id)
"""


def test_xray_trainer_finds_the_fault_of_4_45(side_environment, tmp_path):
    python = side_environment("transformers==4.45.2", "accelerate==1.0.1")
    printed = subprocess.check_output([python, "-c", REPLAY], cwd=tmp_path, text=True)
    assert printed == "microbatch-mean\n"
