"""What eval and the executor hand to Slurm and to verl, and what they refuse."""

import json
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet
import pytest
import submitit

from rlslurm import api
from rlslurm.errors import InputError
from rlslurm.executor import RlslurmExecutor
from rlslurm.experiments import eval_data, evaluating, evaluations
from rlslurm.runner import call
from rlslurm.runner.data import convert
from rlslurm.runs import attach, launch
from rlslurm.runs.directory import Run
from rlslurm.runs.inputs import locate
from rlslurm.script.read import Script
from rlslurm.workloads.verl import evaluate
from tests import verl_versions
from tests.runs.test_launch import SUBMIT, checkpoint
from tests.support import cli, write


@pytest.fixture
def run(scene):
    scene.answer("sbatch", "41")
    scene.answer("srun", "")
    folder = json.loads(cli(*SUBMIT).stdout)["run_dir"]
    for step in 2, 4:
        checkpoint(folder, step, "actor/model_world_size_1_rank_0.pt")
    scene.answer("sbatch", "Submitted batch job 50")
    return Path(folder)


def evaluated(*args):
    return json.loads(cli("eval", "41", "--json", *args).stdout)


@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
@pytest.mark.parametrize("version", verl_versions.VERSIONS)
def test_each_release_of_verl_is_told_to_validate_and_to_write_nothing_of_the_runs(version, backend):
    write("site_configs/v.toml", f'[node]\ndevices = 8\n[environments.verl]\nversion = "{version}"')
    risky = ("trainer.del_local_ckpt_after_load=true", "++trainer.validation_data_dir=/mine")
    plan = api.plan("v", "grpo-qwen3-8b", *risky, set=[f"backend={backend}"])
    added = evaluate.arguments(Script(api.render(plan)), [], "/it's a run/global_step_2", [])
    trainer = verl_versions.compose(version, [*verl_versions.arguments(plan), *added], quick=True).trainer
    assert trainer.val_only and trainer.val_before_train and trainer.resume_from_path == "/it's a run/global_step_2"
    assert (trainer.del_local_ckpt_after_load, trainer.validation_data_dir) == (False, None)
    assert trainer.logger == (["console"] if version == "0.5.0" else ["console", "file"])


def test_an_evaluation_is_followed_on_the_cluster_that_took_it(run, scene, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "east,west")
    scene.answer("sbatch", "50;west")
    evaluated("--step", "2")
    assert any(call.startswith("squeue --clusters=west") for call in scene.calls())


def test_an_array_has_the_runs_allocation_and_its_waiting_elements_are_not_submitted_again(run, scene):
    scene.queue(*((job_id, "PENDING", "Resources", "1:00") for job_id in ("50_0", "50_1")))
    found = evaluated("--step", "all", "--max-running", "1", "--time", "20m")
    assert [(item["step"], item["job_id"], item["state"]) for item in found] == [
        (2, "50_0", "PENDING"),
        (4, "50_1", "PENDING"),
    ]
    options = next(call for call in scene.calls() if "--array=" in call).split()
    assert {"--array=0-1%1", "--time=00:20:00"} <= set(options) and found[1]["log"].endswith("_50_1.out")
    asked = set(Path(found[1]["directory"], "job.sbatch").read_text().splitlines())
    same = {
        line
        for line in (run / "job.sbatch").read_text().splitlines()
        if line.startswith(("#SBATCH --no", "#SBATCH --gp"))
    }
    assert same and asked >= same
    assert "SLURM_CONF=" in (scene.bin / "sbatch.env").read_text()
    assert evaluated() == found and sum(call.startswith("sbatch") for call in scene.calls()) == 2


def test_the_table_keeps_scores_and_a_failed_step_is_tried_again(run, scene):
    for item, status in zip(evaluated("--step", "2,4"), (0, 1), strict=True):
        end = {"time": 1, "attempt": 1, "job_id": item["job_id"], "event": "exit", "status": status}
        write(Path(item["directory"], "events.jsonl"), json.dumps(end | {"message": "broke" * status}))
        write(
            Path(item["directory"], "metrics/attempt-1.log"), "" if status else "step:2 - val-core/a/b/acc/mean@1:0.25"
        )
    shown = cli("eval", "41", "--show", "--follow", status=1)
    assert [line.split() for line in shown.stdout.splitlines()] == [
        ["STEP", "STATE", "a/b/acc/mean@1", "JOB", "ID", "NOTE"],
        ["2", "COMPLETED", "0.25"],
        ["4", "FAILED", "50_1", "broke"],
    ]
    scene.answer("sbatch", "60")
    assert [item["job_id"] for item in evaluated("--step", "all", "--no-array")] == ["50_0", "60"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--step", "3"], "it has: 2, 4"),
        (["--data", "missing.csv"], "does not exist"),
        (["--data", "new.csv"], "has no column 'question'; it has: q, a"),
        (["--set", "data.prompt=q"], "--data SOURCE"),
        (["--data", "new.csv", "--set", "nodes=2"], "cannot --set"),
        (["--data", "new.csv", "--set", "data.max_test_rows=0"], "max_test_rows"),
        (["--data", "new.csv", "--data", "generated", "--set", "data.name=x"], "all the data sets one name"),
        (["--data", "new.csv", "--set", "data.prompt=q", "--set", "data.prompt=a"], "given twice"),
        (["trainer.val_only=false"], "eval sets trainer.val_only itself"),
        (["actor_rollout_ref.rollout.val_kwarg.n=4"], "try: actor_rollout_ref.rollout.val_kwargs.n"),
        (["--time", "soon"], "expected a time"),
    ],
)
def test_bad_input_is_refused_before_the_queue(run, args, message):
    write("new.csv", "q,a\n1+1,2\n")
    assert message in cli("eval", "41", *args, status=2).stderr
    assert not (run.parent / "tasks").exists()


def test_an_array_that_slurm_refuses_suggests_plain_jobs(run, scene):
    scene.answer("sbatch", "sbatch: error: Invalid job array specification", status=1)
    said = cli("eval", "41", "--step", "all", status=2).stderr
    assert "Invalid job array" in said and "try: --no-array" in said


def test_other_data_is_read_as_the_run_read_its_own_unless_columns_are_named():
    own = ["data.source=mine.csv", "data.prompt=It's {q} for $5", "data.answer=a", "data.max_test_rows=3"]
    script = api.render(api.plan("sunk", "grpo-qwen3-8b", set=own))
    (spec,) = eval_data.data_specs(script, ["it's new.csv"], [])
    assert spec == {"label": "it_s_new", "prompt": "It's {q} for $5", "answer": "a", "inherited": True}
    (spec,) = eval_data.data_specs(
        script,
        ["new.csv"],
        ["data.prompt=x", "data.answer=y", "data.name=lighteval/MATH"],
        evaluate.scorers(Script(script)),
    )
    assert (spec["prompt"], spec["answer"], spec["label"], spec["scorer"]) == ("x", "y", *["lighteval/MATH"] * 2)
    assert [one["label"] for one in eval_data.data_specs(script, ["a/x.csv", "b/x.csv"], [])] == ["a/x.csv", "b/x.csv"]


def test_each_of_several_data_sets_is_converted_under_its_name_and_scored_as_the_run_was(run, project):
    row = {"data_source": "lighteval/MATH", "prompt": [{"role": "user", "content": "1+1"}], "reward_model": None}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), write("data/entry/train.parquet", ""))
    used = {"time": 1, "job_id": "41", "event": "cache", "phase": "data", "path": f"{project}/data/entry"}
    write(run / "events.jsonl", json.dumps(used) + "\n")
    write("a.csv", "q,a\n1+1,2\n")
    write("b.jsonl", '{"q": "2+2", "a": 4}')
    words = ("--data", "a.csv", "--data", "b.jsonl", "--set", "data.prompt=q", "--set", "data.answer=a")
    done = cli("eval", "41", "--no-array", "--json", *words)
    assert "b is scored as lighteval/MATH" in done.stderr and "trained on 1 of the prompts in a.csv" in done.stderr
    (job,) = json.loads(done.stdout)
    script = Script(Path(job["directory"], "job.sbatch").read_text())
    convert.main(script.value("JOB_EVAL_RECIPE"), *script.words("JOB_EVAL_DATA"), "out")
    rows = pyarrow.parquet.read_table("out/test.parquet").to_pylist()
    assert [(row["data_source"], row["extra_info"]["rlslurm_scorer"]) for row in rows] == [
        ("a", "lighteval/MATH"),
        ("b", "lighteval/MATH"),
    ]


def test_a_run_that_began_as_an_interactive_job_is_validated_not_held(scene):
    order = attach.interactive(launch.new_run(api.plan("sunk", "grpo-qwen3-8b")), 60)
    phases = Script(evaluating.script_for(order.launch.script, "n", "p", "/run", "actor")).phases()
    assert "train" in phases and "interactive" not in phases


def test_the_executor_refuses_a_site_without_slurm_and_several_tasks_on_a_node(run):
    with pytest.raises(InputError, match="a Slurm cluster"):
        RlslurmExecutor("calls", site="local")
    executor = submitit.AutoExecutor("calls", cluster="rlslurm", rlslurm_site="sunk")
    executor.update_parameters(tasks_per_node=2)
    with pytest.raises(InputError, match="once on each node"):
        executor.submit(print)


@pytest.mark.parametrize(("function", "status"), [(lambda: 1, 1), (os.getcwd, 0)])
def test_bytecode_from_another_python_is_refused_and_a_function_by_name_runs(function, status):
    submitit.core.utils.DelayedSubmission(function).dump("7_submitted.pkl")
    env = os.environ | {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "7"}
    command = [sys.executable, call.__file__, "kit", "3.2", "."]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, "pickled by Python 3.2" in done.stderr) == (status, bool(status))
    assert status or pickle.loads(Path("7_0_result.pkl").read_bytes()) == ("success", os.getcwd())


def test_a_score_is_not_reused_for_a_checkpoint_that_was_saved_again(run, scene):
    (item,) = evaluated()
    end = {"time": 1, "attempt": 1, "job_id": item["job_id"], "event": "exit", "status": 0}
    write(Path(item["directory"], "events.jsonl"), json.dumps(end))
    scene.answer("sbatch", "Submitted batch job 60")
    assert evaluated()[0]["job_id"] == item["job_id"]
    os.utime(run / "global_step_4/data.pt", (time.time() + 1,) * 2)
    assert evaluated()[0]["job_id"].startswith("60")


def test_a_run_whose_data_has_changed_is_evaluated_only_while_the_cache_has_the_old(scene):
    scene.answer("sbatch", "41")
    rows = write("rows.csv", "question,answer\n1+1,#### 2\n")
    run = json.loads(cli(*SUBMIT, "--set", "data.source=rows.csv").stdout)["run_dir"]
    script = Path(run, "job.sbatch")
    entry = locate(script.read_text(), Path.cwd()).data
    event = {"time": 1, "job_id": "41", "event": "cache", "phase": "data", "path": str(entry)}
    write(Path(run, "events.jsonl"), json.dumps(event) + "\n")
    rows.write_text("question,answer\n2+2,#### 4\n")
    assert "the cache no longer has" in cli("eval", "41", "--step", "0", "--no-array", status=2).stderr
    entry.mkdir(parents=True)
    scene.answer("sbatch", "42")
    cli("eval", "41", "--step", "0", "--no-array")


def test_the_score_of_an_abandoned_checkpoint_is_left_out(run):
    (item,) = evaluated()
    write(Path(item["directory"], "events.jsonl"), json.dumps({"time": 5, "job_id": item["job_id"], "event": "start"}))
    assert len(json.loads(cli("eval", run, "--show", "--json", status=None).stdout)) == 1
    with (run / "events.jsonl").open("a") as events:
        print(json.dumps({"time": 9, "attempt": 2, "job_id": "41", "event": "note", "back_to": 2}), file=events)
    assert not evaluations.of_run(Run(run))
