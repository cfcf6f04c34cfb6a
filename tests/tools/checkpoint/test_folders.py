"""What `plan` writes, and what `read` makes of folders that are not as they should be."""

import json
import pathlib
import resource
import shutil
import signal
import subprocess

import pytest

DATA = pathlib.Path(__file__).parents[2] / "data"


def refusal(done):
    assert (done.returncode, done.stdout) == (2, ""), done.stdout
    return done.stderr


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_transformers_loads_the_model_and_the_tokenizer(plan):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    _, loading = AutoModelForCausalLM.from_pretrained(plan.folder, output_loading_info=True)
    assert not any(loading.values())
    tokenizer = AutoTokenizer.from_pretrained(plan.folder)
    assert (tokenizer.pad_token_id, tokenizer.eos_token_id) == (0, 2)
    assert [len(row) for row in plan.rows] == [5, 9, 3, 12, 7, 4, 10, 6]
    for record in plan.records:
        assert tokenizer(record["text"])["input_ids"] == record["input_ids"]
        assert tokenizer.decode(record["input_ids"]) == record["text"]
    assert "one update over all rows, no warm-up" in plan.printed


def test_lengths_from_a_file_give_the_same_folder(plan, make_plan, tmp_path):
    table = tmp_path / "lengths.csv"
    lines = [f"{i};{len(row)}\r\n" for i, row in enumerate(plan.rows)]
    table.write_bytes(("\ufeffid;size\r\n\r\n" + "".join(lines)).encode())
    for options in [(table, "--column", "size"), (plan.data,)]:
        assert contents(make_plan("--lengths-from", *options).folder) == contents(plan.folder)


def test_an_empty_folder_is_filled(token_xray, plan, tmp_path):
    assert token_xray("plan", f"{tmp_path}/", "--lengths-from", plan.data).returncode == 0
    assert contents(tmp_path) == contents(plan.folder)


def test_nothing_is_overwritten(token_xray, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    assert "already holds files" in refusal(token_xray("plan", tmp_path))
    assert "is not a folder" in refusal(token_xray("plan", tmp_path / "config.json"))
    assert "cannot write" in refusal(token_xray("plan", tmp_path / "config.json" / "probe"))
    assert contents(tmp_path) == {"config.json": b"mine"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--lengths", "5,0,3"), "has 0 for a length"),
        (("--lengths", "1,1"), "no target"),
        (("--lengths", "4194304,1"), "at most 4194304 tokens"),
        (("--lengths", "5", "--lengths-from", "x"), "not both"),
        (("--lengths-from", "missing.txt"), "cannot read missing.txt"),
    ],
)
def test_bad_lengths_leave_nothing(token_xray, tmp_path, options, words):
    assert words in refusal(token_xray("plan", tmp_path / "probe", *options))
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("name", ["", "new"])
def test_a_write_that_fails_leaves_nothing(tmp_path, name):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    command = ["token-xray", "plan", tmp_path / name]
    done = subprocess.run(command, preexec_fn=limit_files, capture_output=True, text=True)
    assert "cannot write" in refusal(done)
    assert contents(tmp_path) == {}


def test_a_plan_and_checkpoint_of_version_1_are_read(token_xray):
    """Saved after one step of SGD on a mean of the sequence means of lengths 3 and 2."""
    folder = DATA / "checkpoint_v1"
    done = token_xray("read", folder, folder, "--lr", 0.1, "--json")
    (panel,) = json.loads(done.stdout)["aggregation"]["panels"]
    assert panel["measured"] == [pytest.approx([0.75, 0.75], 1e-5), pytest.approx([1.5], 1e-5)]


def test_shards_are_read(plan, train, tmp_path):
    trained = train(plan, lr=0.1, shard="20KB")
    shards = sorted(trained.glob("*.safetensors"))
    assert len(shards) > 2
    assert plan.panel(trained, "--lr", 0.1) | {"title": ""} == plan.panel(
        train(plan, lr=0.1), "--lr", 0.1
    ) | {"title": ""}
    shards[-1].rename(tmp_path / "away")
    assert f"{shards[-1]} is missing" in refusal(plan.read(trained, "--lr", 0.1))
    (tmp_path / "away").rename(shards[-1])
    (trained / "model.safetensors.index.json").unlink()
    assert plan.read(trained, "--lr", 0.1).returncode == 0
    for shard in shards:
        shutil.copy(shard, trained / f"copy-{shard.name}")
    assert "Name the one file" in refusal(plan.read(trained, "--lr", 0.1))


def test_the_checkpoint_is_found(plan, train, tmp_path):
    trained = train(plan, lr=0.1)
    assert plan.read(trained / "model.safetensors", "--lr", 0.1).returncode == 0
    assert "holds no .safetensors file" in refusal(plan.read(tmp_path, "--lr", 0.1))
    assert "does not exist" in refusal(plan.read(tmp_path / "none", "--lr", 0.1))
    shutil.copytree(trained, tmp_path / "checkpoint-1")
    assert plan.read(tmp_path, "--lr", 0.1).returncode == 0
    shutil.copytree(trained, tmp_path / "checkpoint-2")
    assert "holds 2 checkpoints" in refusal(plan.read(tmp_path, "--lr", 0.1))


def test_another_plan_is_refused(token_xray, plan, make_plan, train):
    trained = train(plan, lr=0.1)
    same_size, smaller = make_plan("--lengths", "9,5,3,12,7,4,10,6"), make_plan()
    assert "another plan" in refusal(same_size.read(trained, "--lr", 0.1))
    assert "another plan" in refusal(smaller.read(trained, "--lr", 0.1))
    assert "holds no plan.json" in refusal(token_xray("read", trained, plan.folder, "--lr", 0.1))


def test_damage_is_named(plan, train):
    from safetensors.torch import load_file, save_file

    file = train(plan, lr=0.1) / "model.safetensors"
    whole, tensors = file.read_bytes(), {k: v.clone() for k, v in load_file(file).items()}
    for damaged, words in [
        (whole[:-1], "cut short"),
        (b"", "empty"),
        (b"PK\x03\x04" + whole, "not a safetensors file"),
    ]:
        file.write_bytes(damaged)
        assert words in refusal(plan.read(file, "--lr", 0.1))
    embedding = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, file)
    assert "holds no embed_tokens.weight" in refusal(plan.read(file, "--lr", 0.1))
    save_file({"_orig_mod.model.embed_tokens.weight": embedding}, file)
    assert plan.panel(file, "--lr", 0.1)["cause"] == "frozen-head"
    embedding[20, 21] *= 2
    save_file({"model.embed_tokens.weight": embedding}, file)
    assert "damaged" in refusal(plan.read(file, "--lr", 0.1))


@pytest.mark.parametrize(
    "options",
    [
        ("--lr", 0),
        ("--lr", "nan"),
        ("--eps", -1),
        ("--tolerance", -1),
        ("--optimizer", "lion"),
        ("--objective", "x"),
    ],
)
def test_bad_settings_are_refused(plan, options):
    assert f"{options[0]} must be" in refusal(plan.read(plan.folder, *options))
