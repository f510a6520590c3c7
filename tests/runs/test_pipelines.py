"""What a pipeline, a fork and a committed script are refused for, before anything is queued."""

import json
import zipfile
from pathlib import Path

import pytest

from rlslurm.cli import views
from rlslurm.runs.status import Status
from rlslurm.script.read import Script
from tests.support import ROOT, cli, write

SUBMIT = ("submit", "--json", "--site", "sunk", "grpo-qwen3-8b", "--no-check", "--set=prepare.where=inline")
STEPS = ("trainer.total_training_steps=50", "trainer.save_freq=10", "trainer.max_actor_ckpt_to_keep=2")


@pytest.fixture
def first(scene):
    """A run that is in the queue, with a checkpoint at step 10."""
    write("base/config.json", json.dumps({"num_attention_heads": 3, "num_key_value_heads": 3}))
    scene.answer("sbatch", "41")
    run = Path(json.loads(cli(*SUBMIT, "--name=first", "--set=model=base", *STEPS).stdout)["run_dir"])
    for name in "data.pt", "actor/model_world_size_1_rank_0.pt":
        zipfile.ZipFile(write(run / "global_step_10" / name, ""), "w").close()
    scene.queue(("41", "RUNNING", "None", "1:00"))
    scene.answer("sbatch", "42")
    return run


def queued(scene):
    return [call for call in scene.calls() if call.startswith("sbatch --parsable")][1:]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("merge", "first", "--step=50"), "try: --after first"),
        (("merge", "first", "--after=nobody"), "there is no run 'nobody'"),
        (("merge", "first", "--after=first", "--step=60"), "ends at step 50"),
        (("merge", "first", "--after=first", "--step=45"), "will end without step 45: trainer.save_freq is 10"),
        (("eval", "first", "--after=first", "--step=30"), "trainer.max_actor_ckpt_to_keep is 2"),
        (("eval", "first", "--after=first", "--step=all"), "cannot be known before run first has completed"),
        (("eval", "first", "--after=first", "--show"), "they need only the run"),
        ((*SUBMIT, "--set=model=run:frist"), "try: first"),
        ((*SUBMIT, "--set=model=run:"), "names no run"),
        ((*SUBMIT, "--set=model=run:first", "--set=model_revision=main"), "must be a step"),
        (("fork", "first", "--step=20"), "it has: 10"),
        (("fork", "first", "--name=first"), "exists already"),
        (("fork", "first", "--name=../out"), "cannot name a run"),
        (("fork", "first", "trainer.default_local_dir=checkpoints/run_first"), "fork sets trainer.default_local_dir"),
        (("fork", "first"), "was saved on 1 devices"),
    ],
)
def test_what_could_only_fail_is_refused(first, scene, args, message):
    assert message in cli(*args, status=2).stderr
    assert not queued(scene) and list(first.parent.glob("run_*")) == [first]


def test_a_run_that_saves_nothing_cannot_be_followed(scene):
    scene.answer("sbatch", "41")
    cli(*SUBMIT, "--name=first", "trainer.save_freq=-1")
    scene.queue(("41", "PENDING", "Resources", "1:00"))
    said = cli(*SUBMIT, "--set=model=run:first", status=2).stderr
    assert "run first will end without a checkpoint: trainer.save_freq is -1" in said and not queued(scene)


def test_sizes_are_checked_against_the_model_that_the_first_run_began_with(first):
    job = ("check", "--site", "sunk", "grpo-qwen3-8b", "--set=model=run:first")
    said = cli(*job, "actor_rollout_ref.rollout.tensor_model_parallel_size=2", status=2).stdout
    assert "heads" in said and "not at hand" not in said


def test_a_model_of_transformers_5_is_refused_in_an_image_that_would_misread_it(scene):
    preset, job = "--set=images.verl.preset=0.9.1-vllm", ("check", "--site", "sunk", "grpo-qwen3-0.6b", "--json")
    scene.answer("sbatch", "41")
    cli(*(word.replace("grpo-qwen3-8b", "sft-qwen3-0.6b") for word in SUBMIT), "--name=first", preset)
    scene.queue(("41", "PENDING", "Resources", "1:00"))
    write("saved/config.json", json.dumps({"rope_parameters": {"rope_theta": 1e6}}))
    for model in "--set=model=run:first", "--set=model=./saved":
        (found,) = (one for one in json.loads(cli(*job, model, status=2).stdout) if one["level"] == "error")
        assert "saved by transformers 5" in found["problem"] and found["fix"] == preset.replace("=", " ", 1)
        cli(*job, model, preset)


@pytest.mark.parametrize(("backend", "holds_devices"), [("fsdp", False), ("megatron", True)])
def test_a_merge_that_waits_holds_devices_only_for_megatron(scene, backend, holds_devices):
    scene.answer("sbatch", "41")
    cli(*SUBMIT, f"--set=backend={backend}", *STEPS)
    scene.queue(("41", "PENDING", "Resources", "1:00"))
    scene.answer("sbatch", "42")
    task = json.loads(cli("merge", "41", "--after=41", "--json").stdout)["run_dir"]
    assert bool(Script(Path(task, "job.sbatch").read_text()).option("gpus-per-node")) == holds_devices
    assert "--dependency=afterok:41 --kill-on-invalid-dep=yes" in queued(scene)[0]


def test_an_evaluation_that_waits_is_scored_like_the_data_that_the_run_will_train_on(scene):
    row = {"data_source": "lighteval/MATH", "reward_model": {"ground_truth": "2"}}
    rows = (row | {"prompt": [{"role": "user", "content": f"{n}+1"}]} for n in range(40))
    write("math.jsonl", "\n".join(map(json.dumps, rows)))
    write("new.csv", "q,a\n1+9,10\n")
    write("jobs/math.toml", 'model = "a/b"\ndata.source = "math.jsonl"\noverrides.trainer.save_freq = 1')
    scene.answer("sbatch", "41")
    cli(*(word.replace("grpo-qwen3-8b", "math") for word in SUBMIT))
    scene.queue(("41", "PENDING", "Resources", "1:00"))
    scene.answer("sbatch", "42")
    said = cli("eval", "41", "--after=41", "--data=new.csv", "--set=data.prompt=q", "--set=data.answer=a").stderr
    assert "new is scored as lighteval/MATH" in said


def test_a_fork_that_is_damaged_or_that_slurm_refuses_leaves_nothing(first, scene):
    scene.answer("sbatch", "sbatch: error: Invalid account", 1)
    assert "Invalid account" in cli("fork", "first", "--no-check", status=2).stderr
    write(first / "global_step_10/data.pt", "cut short")
    assert "is damaged" in cli("fork", "first", "--no-check", status=2).stderr
    assert list(first.parent.glob("run_*")) == [first]


def test_a_fork_does_not_write_over_the_generations_of_its_parent(first, scene):
    def forked(run, name, *words):
        cli("fork", run, "--no-check", f"--name={name}", *words)
        return [word for word in queued(scene)[-1].split() if "_data_dir" in word]

    own = "trainer.rollout_data_dir=dumps", "trainer.validation_data_dir='${trainer.default_local_dir}/v'"
    assert forked("first", "second", *own) == list(own)
    assert forked("second", "third") == [own[1], f"++trainer.rollout_data_dir={first.parent}/run_third/rollout_data"]


def test_a_fork_keeps_the_model(first):
    write(first / "inputs/model", "base@\n/gone\nits-hash\n")
    write(first / "latest_checkpointed_iteration.txt", "10")
    said = cli("fork", "first", "--no-check", "actor_rollout_ref.model.path=Qwen/Qwen3-4B", status=2).stderr
    assert "has trained another model" in said


@pytest.fixture
def script(scene):
    scene.answer("sbatch", "41")
    cli("render", "--site", "sunk", "grpo-qwen3-8b", "--set=prepare.where=inline", "-o", "train.sbatch")
    return Path("train.sbatch")


def test_a_script_has_the_findings_of_its_job_however_it_was_saved(script):
    expected = cli("check", "--json", "--site", "sunk", "grpo-qwen3-8b", "--set=prepare.where=inline").stdout
    text = script.read_text()
    for saved in text, "\ufeff" + text.replace("\n", "\r\n"):
        script.write_bytes(saved.encode())
        assert cli("check", "--json", script).stdout == expected
        assert cli("submit", "--dry-run", script).stdout == text


@pytest.mark.parametrize(
    ("old", "new", "args", "message"),
    [
        ("--nodes=1", "--nodes=2", (), "was made for 1 node(s), and its #SBATCH line asks for 2"),
        ("--gpus-per-node=8", "--gpus-per-node=4", (), "was made for 8 device(s) a node"),
        ("--gpus-per-node=8", "--gres=gpu:h100:2", (), "--set node.devices=2"),
        ("actor.optim.lr=", "actor.optim.lrr=", (), "optim.lrr"),
        ("JOB_MODEL=Qwen/Qwen3-8B", "JOB_MODEL=./gone", (), "is not a folder with a config.json"),
        ("--output=%x_%j.out", "--output=mine.out", (), "which submit could not keep to"),
        ('\nmain "$@"\n', "\n", (), "is cut short"),
        ("\nEND_OF_FILE\n", "\nEND_OF_FILE \n", (), "has spaces at the ends of its lines"),
        ("# rlslurm-inputs", "#", (), "was not made by `rlslurm render`"),
        ("", "", ("trainer.total_epoch=2",), "trainer.total_epochs"),
        ("", "", ("--nodes=2",), "is rendered already"),
        ("", "", ("--site=rocm",), "was rendered for the site sunk"),
    ],
)
def test_a_scripts_own_mistakes_are_found(script, scene, old, new, args, message):
    assert old in (text := script.read_text())
    script.write_text(text.replace(old, new, 1))
    for command in "check", "submit":
        assert message in cli(command, script, *args, status=2).output
    assert not Path("checkpoints").exists()


def test_a_script_of_format_1_is_checked(scene):
    scene.answer("sbatch", "41")
    said = cli("check", ROOT / "tests/formats/slurm-0.2.0/train.sbatch", "trainer.total_epoch=2", status=2).stdout
    assert "has format 1" in said and "error: " in said and "trainer.total_epochs" in said


@pytest.mark.parametrize(
    ("names", "text"),
    [("n1", "n1"), ("gpu08 gpu09 gpu10 gpu12", "gpu[08-10,12]"), ("a9 a10 b-1 head", "a[9-10],b-1,head"), ("", "")],
)
def test_nodes_are_written_as_slurm_writes_them(names, text):
    assert views.nodes(Status(run="r", job_id="1", state="RUNNING", nodes=names.split())) == text
