"""What submit, resume and merge hand to sbatch, and what they refuse."""

import json
from pathlib import Path

import pytest

from rlslurm.runs import launch, resuming, status
from rlslurm.runs.directory import Run
from rlslurm.script.read import Script
from rlslurm.workloads.verl.config import ACTOR, ROLLOUT
from rlslurm.workloads.verl.node.merge import merge
from tests.support import cli, write

SUBMIT = ("submit", "--site", "sunk", "grpo-qwen3-8b", "--no-check", "--json", "--set", "prepare.where=inline")


@pytest.fixture
def scene(scene):
    scene.answer("sbatch", "Welcome to the cluster\n41;west\n0 hours left this month\n")
    return scene


def seen_by_sbatch(scene):
    return dict(line.partition("=")[::2] for line in (scene.bin / "sbatch.env").read_text().splitlines())


def checkpoint(run, step, *files):
    for name in "data.pt", *files:
        write(Path(run, f"global_step_{step}", name), "")
    write(Path(run, "latest_checkpointed_iteration.txt"), str(step))


def test_submit_records_the_run_before_it_starts(scene, project):
    job = json.loads(cli(*SUBMIT).stdout)
    assert (job["run"], job["job_id"], job["run_dir"]) == ("41", "41", str(project / "checkpoints/run_41"))
    assert Path(job["log"]).parent.is_dir()
    cli("render", "--check", "checkpoints/run_41/job.sbatch")
    assert json.loads(Path("checkpoints/run_41/run.json").read_text())["devices"] == 8


def test_an_outer_jobs_variables_do_not_reach_the_new_one(scene):
    outer = {"SLURM_MEM_PER_CPU": "1", "SBATCH_TIMELIMIT": "5", "SBATCH_PARTITION": "a", "SBATCH_ACCOUNT": "b"}
    cli(*SUBMIT, "--set", "slurm.partition=h200", env=outer | {"SLURM_CONF": "/c"})
    assert {name for name in seen_by_sbatch(scene) if name.startswith(("SLURM", "SBATCH"))} == {
        "SLURM_CONF",
        "SBATCH_ACCOUNT",
    }


def test_a_name_is_used_once_and_must_be_a_name(scene):
    cli(*SUBMIT, "--name", "mine")
    assert "try: rlslurm resume mine" in cli(*SUBMIT, "--name", "mine", status=2).stderr
    assert "cannot name a run" in cli(*SUBMIT, "--name", "../up", status=2).stderr
    assert len(scene.calls()) == 1


def test_a_refusal_by_slurm_is_passed_on_and_leaves_no_run(scene):
    scene.answer("sbatch", "sbatch: error: invalid partition specified: nope", status=1)
    assert "invalid partition" in cli(*SUBMIT, "--name", "mine", status=2).stderr
    assert json.loads(cli("status", "--json").stdout) == []


def test_a_directory_that_pyxis_would_misread_is_refused_before_the_queue(scene, project, monkeypatch):
    (project / "a,b").mkdir()
    monkeypatch.chdir("a,b")
    assert "',' in it" in cli(*SUBMIT, status=2).stderr


@pytest.mark.parametrize("setting", ["storage.root=my runs", "data.source=my rows.csv", "mounts=['/my data']"])
def test_a_space_that_pyxis_cannot_mount_is_refused_before_the_queue(scene, setting):
    write("my rows.csv", "question,answer\n")
    check = ("check", "--site", "sunk", "grpo-qwen3-8b", "--set", setting)
    assert "which has a space in it" in cli(*check, status=2).stdout
    assert "a space" not in cli(*check, "--set", "container.runtime=apptainer", status=None).stdout


@pytest.mark.parametrize("variable", ["RAY_AUTH_MODE=disabled", "RAY_USE_TLS=0", "RAY_TLS_CA_CERT=ca"])
def test_a_variable_that_would_open_ray_needs_a_trusted_network(variable):
    render = ("render", "--site", "sunk", "grpo-qwen3-8b", "--set", f"env.{variable}")
    assert "ray.trusted_network = true" in cli(*render, status=2).stderr
    assert variable in cli(*render, "--set", "ray.trusted_network=true").stdout


def test_resume_keeps_the_runs_variables_and_overrides_not_the_shells(scene, project):
    cli(*SUBMIT, env={"VERL_TAG": "first"})
    scene.answer("sbatch", "42")
    cli("resume", "41", "a=1", "b=1", "--no-check", "--time", "2h", env={"VERL_TAG": "second", "DATA_DIR": "/other"})
    scene.answer("sbatch", "43")
    cli("resume", "a=2", "--no-check")
    assert scene.calls()[-1].endswith("--time=02:00:00 /dev/stdin b=1 a=2")
    env = seen_by_sbatch(scene)
    assert (env["VERL_TAG"], env["DATA_DIR"], env["RUN_DIR"]) == ("first", "", str(project / "checkpoints/run_41"))
    scene.queue(("43", "RUNNING", "None", "1:00"))
    assert "is still RUNNING" in cli("resume", "42", status=2).stderr


def test_resume_refuses_a_world_size_that_cannot_load_the_checkpoint(scene):
    run = json.loads(cli(*SUBMIT, "trainer.n_gpus_per_node=4").stdout)["run_dir"]
    checkpoint(run, 4, *(f"actor/model_world_size_4_rank_{rank}.pt" for rank in range(4)))
    assert "saved on 4 devices, and this job has 2" in cli("resume", "trainer.n_gpus_per_node=2", status=2).stderr
    cli("resume")


def test_merge_refuses_what_would_be_lost_or_is_not_there(scene):
    run = json.loads(cli(*SUBMIT).stdout)["run_dir"]
    assert "no whole checkpoint" in cli("merge", "41", status=2).stderr
    checkpoint(run, 4, "actor/model_world_size_1_rank_0.pt")
    assert "try: --step 4" in cli("merge", "41", "--step", "5", status=2).stderr
    assert "retention" in cli("merge", "41", "-o", f"{run}/global_step_4/actor/hf", status=2).stderr
    Path("link").symlink_to(run)
    for place in f"{run}/global_step_99", "link/global_step_99":
        assert "the place of a checkpoint" in cli("merge", "41", "-o", place, status=2).stderr
    assert "exists already" in cli("merge", "41", "-o", ".", status=2).stderr


@pytest.mark.parametrize(
    ("file", "backend", "on_device"),
    [
        ("actor/model_world_size_1_rank_0.pt", "fsdp", False),
        ("actor/dist_ckpt/__0_0.distcp", "megatron", True),
        ("actor/model/huggingface/model.safetensors", "fsdp", False),
        ("actor/model/huggingface/adapter/adapter_model.safetensors", "fsdp", False),
    ],
)
def test_merge_takes_a_device_only_where_verls_merger_needs_one(scene, file, backend, on_device):
    checkpoint(json.loads(cli(*SUBMIT).stdout)["run_dir"], 4, file)
    task = Run(Path(json.loads(cli("merge", "41", "--json").stdout)["run_dir"]))
    assert launch.as_before(task).args[2] == backend
    assert bool(Script(task.script.read_text()).option("gpus-per-node")) == on_device


def test_merge_copies_the_model_that_megatron_has_already_written():
    write("a b/model/huggingface/model.safetensors", "weights")
    write("a b/model/huggingface/config.json", "{}", 0o640)
    merge(Path("a b"), "megatron", Path("out"))
    assert Path("out/model.safetensors").read_text() == "weights"
    assert Path("out/model.safetensors").stat().st_mode & 0o777 == 0o640


def test_merge_refuses_a_lora_adapter_that_only_megatron_can_read(scene):
    checkpoint(json.loads(cli(*SUBMIT).stdout)["run_dir"], 4, "actor/adapter_checkpoint/mp_rank_00_adapter.pt")
    assert "only a LoRA adapter" in cli("merge", "41", status=2).stderr


@pytest.mark.parametrize(("rank", "given", "added"), [(8, "", True), (8, "safetensors", False), (0, "", False)])
def test_an_evaluations_engine_loads_the_base_model_so_that_it_is_sent_the_adapter(scene, rank, given, added):
    words = [f"actor_rollout_ref.model.lora_rank={rank}", *([f"{ROLLOUT}.load_format={given}"] if given else [])]
    checkpoint(json.loads(cli(*SUBMIT, *words).stdout)["run_dir"], 4, "actor/model_world_size_1_rank_0.pt")
    cli("eval", "41", "--no-array")
    (call,) = (call for call in scene.calls() if "val_only" in call)
    assert (f"{ROLLOUT}.load_format=auto" in call) == added


def test_resume_checks_its_overrides_against_the_scripts_own_derived_values(scene):
    cli(*SUBMIT)
    assert "try: trainer.total_epochs=3" in cli("resume", "trainer.total_epoch=3", status=2).stderr
    assert "micro" in cli("resume", f"{ACTOR}.ppo_mini_batch_size=8", f"{ROLLOUT}.n=1", status=2).stderr
    assert sum(call.startswith("sbatch") for call in scene.calls()) == 1
    cli("resume", "trainer.total_epoch=3", "--no-check")


def test_resume_only_warns_once_the_job_file_has_changed(scene):
    write("jobs/mine.toml", 'extends = "grpo-qwen3-8b"')
    cli(*SUBMIT[:3], "mine", *SUBMIT[4:])
    write("jobs/mine.toml", 'extends = "grpo-qwen3-8b"\nmodel = "Qwen/Qwen3-4B"')
    assert "warning: verl 0.5.0 has no key" in cli("resume", "trainer.total_epoch=3").stderr


def test_resume_asks_slurm_about_a_new_time_limit(scene):
    cli(*SUBMIT)
    scene.answer("sbatch", "sbatch: error: Requested time limit is invalid", status=1)
    assert "a shorter --time" in cli("resume", "--time", "90h", status=2).stderr


def test_resume_renders_again_only_when_asked_and_keeps_the_runs_size(scene):
    write("jobs/mine.toml", 'extends = "grpo-qwen3-8b"')
    cli(*SUBMIT[:3], "mine", *SUBMIT[4:])
    write("jobs/mine.toml", 'extends = "grpo-qwen3-8b"\nenv.EDITED = "yes"')
    order = resuming.resumption(status.find("41"))
    assert "EDITED" not in order.launch.script
    again = resuming.rendered_again(order, ("node.memory=999G",)).launch
    assert "EDITED=yes" in again.script and "--mem=999G" in again.script and again.env == order.launch.env
    assert "a run keeps its nodes and devices" in cli("resume", "--set", "nodes=2", status=2).stderr
    assert "a run keeps its code" in cli("resume", "--set", "code.paths=['jobs']", status=2).stderr


def test_a_way_to_start_is_not_remembered_once_the_run_has_a_checkpoint(scene):
    cli(*SUBMIT)
    scene.answer("sbatch", "42")
    cli("resume", "trainer.resume_mode=disable", "trainer.total_epochs=2")
    assert "trainer.resume_mode=disable" in resuming.resumption(status.find("41")).launch.args
    checkpoint("checkpoints/run_41", 2, "actor/model.pt")
    # The job never got as far as to start over, so that is still to be done.
    assert "trainer.resume_mode=disable" in resuming.resumption(status.find("41")).launch.args
    write("checkpoints/run_41/events.jsonl", '{"time":1,"job_id":"42","event":"note","from_step":0}')
    assert resuming.resumption(status.find("41")).launch.args == ("trainer.total_epochs=2",)


def test_resume_says_that_an_interactive_run_does_not_train_by_itself(scene):
    cli(*SUBMIT, "--interactive")
    assert "the job is interactive" in cli("resume").stderr


def test_a_job_may_need_what_the_one_before_it_makes(scene):
    cli(*SUBMIT, "--name", "first")
    scene.queue(("41", "RUNNING", "None", "1:00"))
    start = ("trainer.resume_mode=resume_path", "trainer.resume_from_path=checkpoints/run_first/global_step_5")
    second = ("submit", "--site", "sunk", "grpo-qwen3-8b", "--set", "storage.check_shared=false", "--dry-run", *start)
    assert "global_step_5 does not exist" in cli(*second, status=2).stderr
    assert "the job that this one follows" in cli(*second, "--after", "first").stderr


def test_a_run_cannot_take_a_sweeps_name_nor_a_sweep_stand_for_one_run(scene):
    write(".rlslurm/sweeps/lr/sweep.json", "{}")
    assert "a sweep is called lr" in cli(*SUBMIT, "--name", "lr", status=2).stderr
    assert "lr is a sweep" in cli("logs", "lr", status=2).stderr


@pytest.mark.parametrize("fits", [True, False])
def test_a_prepare_job_keeps_the_sites_place_and_its_four_hours_where_it_can(scene, fits):
    write(scene.bin / "sbatch", f'#!/bin/sh\n[ "$1" != --test-only ] || exit {int(not fits)}\necho 41', 0o755)
    place = "slurm.options=['--reservation=rl', '--exclude=n4', '--nice=5']"
    job = json.loads(cli("prepare", "--json", "--site", "sunk", "grpo-qwen3-8b", "--smoke", "--set", place).stdout)
    asked = {line.name: line.option for line in Script(Path(job["run_dir"], "job.sbatch").read_text()).directives}
    assert {"reservation", "exclude"} <= set(asked) and "nice" not in asked and ("time-min" not in asked) == fits
