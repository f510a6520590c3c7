"""Runs, merges and evaluations that are queued in one go, on real Slurm."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.cluster import containers, real_verl, staged
from tests.cluster.harness import wait_until
from tests.cluster.laptop import Laptop
from tests.cluster.staged import answer, submit, weights
from tests.cluster.user import LIGHT_RAY, SMALL, User
from tests.support import ROOT

SECOND = ("--set", "model=run:first", "+rate=10")
MERGED = ("merged/global_step_2", "global_step_2/actor")
IS_THE_CHECKPOINT = """
import sys, torch, transformers
name = "model.layers.0.mlp.up_proj.weight"
start, merged = (transformers.AutoModelForCausalLM.from_pretrained(path).state_dict()[name] for path in sys.argv[1:3])
saved = torch.load(f"{sys.argv[3]}/model_world_size_1_rank_0.pt", weights_only=False)[name]
assert torch.equal(merged.bfloat16(), getattr(saved, "_local_tensor", saved).bfloat16())
assert not torch.equal(merged.bfloat16(), start.bfloat16()), "the weights were not trained"
"""

image = pytest.fixture(scope="module")(containers.publish)


@pytest.fixture
def alice(user):
    return staged.set_up(user)


def notes(user, **options):
    """The state and the reason of each run and of each of its tasks."""
    runs = answer(user, "status", **options)
    return {
        " ".join(filter(None, (run["run"], job.get("kind")))): (job["state"], job["reason"])
        for run in runs
        for job in (run, *run["tasks"])
    }


def test_a_pipeline_waits_through_a_time_limit_and_its_second_run_keeps_its_model(alice):
    hold = alice.write("hold-first-1", "")
    for name in "easy", "hard":
        alice.write(f"{name}.csv", f"q,a\n{name},2\n")
    # All of the time limit is kept for saving, so the job requeues itself after a step.
    first = submit(alice, "first", "--time=15m", "--set=recovery.save_seconds=900")
    second = submit(alice, "second", *SECOND)
    assert "try: --after second" in alice.rlslurm("merge", "second", status=2).stderr
    merge = answer(alice, "merge", "second", "--after", "second")
    sets = ("--data", "easy.csv", "--data", "hard.csv")
    (queued,) = answer(alice, "eval", "second", "--after", "second", *sets)
    assert (queued["step"], queued["state"]) == (None, "PENDING")

    alice.wait_for(first, "holding")
    followers = ("first merge", "second", "second merge", "second eval")
    waiting = dict.fromkeys(followers, ("PENDING", "waiting for run first"))
    wait_until(lambda: waiting.items() <= notes(alice).items(), 60, "the prepare jobs to end")
    table = alice.rlslurm("status").stdout
    assert re.findall(r"^(\w+|  \w+ last) +\d+ +[A-Z]+", table, re.MULTILINE) == [
        *("first", "  merge last"),
        *("second", "  merge last", "  eval last"),
    ]
    assert re.search(r"^first .* RUNNING +n\d ", table, re.MULTILINE)
    hold.unlink()

    (scored,) = answer(alice, "eval", "second", "--show", "--follow")
    assert "stopping before the time limit, with step 1 saved" in alice.log(first) and weights(second, 2) == 1022
    assert scored["step"] == 2 and scored["scores"] == {
        f"val-core/{name}/acc/mean@1": 1022 for name in ("easy", "hard")
    }
    for job in (second, scored):  # A job's log begins with that of its prepare job, which may build.
        *_, own = re.split(r"\] job \S+, attempt 1,", alice.log(job))
        assert "phase train" in own and "building" not in own, "a job converted data while holding devices"
    alice.finish(merge)
    assert Path(merge["model"]).resolve() == Path(second["run_dir"], "merged/global_step_2")
    assert "the model is in" in alice.rlslurm("logs", merge["job_id"]).stdout
    assert re.search(r"^eval +\d+ +COMPLETED +2 +1022 +1022", alice.rlslurm("status", "second").stdout, re.MULTILINE)

    # Plain sbatch finds the merged model by itself.
    alice.rlslurm("render", "--site", "bed", "staged", *SECOND, "-o", "job.sbatch")
    alice.finish(plain := alice.sbatch("job.sbatch"))
    assert weights(plain, 2) == 1022

    shutil.rmtree(first["run_dir"])
    alice.finish(answer(alice, "resume", "second", "--no-check", "trainer.total_training_steps=3"))
    assert weights(second, 3) == 1032
    assert "has trained another model" in alice.rlslurm("resume", "second", "--set=model=base", "x=1", status=2).stderr


def test_a_failed_first_stage_ends_the_rest_and_resume_queues_it_again(alice):
    fail, hold = alice.write("fail-first", ""), alice.write("hold-first-1", "")
    first, second = submit(alice, "first"), submit(alice, "second", *SECOND)
    third = submit(alice, "third", *SECOND, "--set", "model_revision=1")
    answer(alice, "eval", "second", "--after", "second", "--step", "0,last")
    hold.unlink()
    alice.finish(first, "FAILED", 1)
    wait_until(lambda: not alice.run("squeue", "-h", "--me").stdout, 90, "Slurm to cancel the rest")
    ended = notes(alice)
    assert ended.pop("first")[0] == "FAILED" and set(ended.values()) == {("CANCELLED", "not started: run first failed")}
    assert "run first failed" in alice.rlslurm("why", "second", status=None).stdout
    assert {item["reason"] for item in answer(alice, "eval", "second", "--show")} == {"not started: run first failed"}
    assert "try: rlslurm resume first" in alice.rlslurm("resume", "second", status=2).stderr

    fail.unlink()
    hold = alice.write("hold-first-1", "")
    answer(alice, "resume", "first")
    second, third = answer(alice, "resume", "second"), answer(alice, "resume", "third")
    swept = answer(alice, "sweep", "--site", "bed", "staged", "--no-check", *SECOND[:2], "+rate=2,3")
    merges = [task for task in alice.status(first)["tasks"] if task["state"] == "PENDING"]
    assert [task["step"] for task in merges] == [None, 1], "runs that want the same model share one merge"
    hold.unlink()
    for job in second, third, *swept:
        alice.finish(job)
    assert [weights(job, 2) for job in (second, third, *swept)] == [1022, 1021, 1006, 1008]


@pytest.mark.long
def test_on_one_host_a_pipeline_runs_and_a_cancelled_stage_ends_the_rest(alice):
    light = f'environments.verl.activate = ["PATH={LIGHT_RAY}:$PATH"]'
    alice.write("site_configs/bed.toml", f'scheduler = "local"\n{light}\n{SMALL}')

    def ask(*args, **options):
        return answer(alice, *args, host="n1", **options)

    hold = alice.write("hold-first-2", "")
    first = ask("submit", "--site=bed", "staged", "--no-check", "--name=first")
    second = ask("submit", "--site=bed", "staged", "--no-check", "--name=second", *SECOND)
    alice.wait_for(first, "holding")
    alice.rlslurm("cancel", "first", host="n1")
    stopped = ("CANCELLED", "not started: run first was stopped")
    wait_until(lambda: notes(alice, host="n1")["second"] == stopped, 60, "the second run to give up")
    ask("resume", "first", "--no-check")
    ask("resume", "second")
    ask("eval", "second", "--after", "second")
    hold.unlink()
    (scored,) = ask("eval", "second", "--show", "--follow")
    assert weights(second, 2) == 1022 and list(scored["scores"].values()) == [1022]


@pytest.mark.long
def test_the_manuals_pipeline_with_real_verl_and_a_teammates_fork_of_it(cluster, user):
    real_verl.set_up(user)
    page = (ROOT / "docs/how-to/pipelines.md").read_text()
    for text, file in re.findall(r"```toml\n(# (\S+).*?)```", page, re.DOTALL):
        user.write(file, text)
    # The project's jobs of these names stand in for the built-in ones, which need accelerators.
    sft = 'model = "tiny"\noverrides = { optim.lr = 1e-2, trainer.total_training_steps = 2 }'
    user.write("jobs/sft-qwen3-0.6b.toml", f'extends = "sft-smollm2-135m"\n{sft}')
    rl = "overrides.trainer = { total_training_steps = 2, save_freq = 1, test_freq = -1 }"
    user.write("jobs/grpo-qwen3-0.6b.toml", f'extends = "tiny"\n{rl}')
    for name in "easy", "hard":
        user.write(f"{name}.csv", f"problem,answer\nAn {name} sum: 1 + 1?,2\nAn {name} sum: 2 + 2?,4\n")
    done = user.run("bash", "-ec", re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1], env={"RLSLURM_SITE": "bed"})
    print(done.stderr, done.stdout)
    first, second = answer(user, "status")
    assert first["state"] in ("PENDING", "RUNNING") and second["state"] == "PENDING"

    for job in first, second, *second["tasks"]:
        user.finish(job, timeout=1500)
    print(user.rlslurm("status").stdout, user.rlslurm("status", "rl").stdout)
    (scored,) = answer(user, "eval", "rl", "--show")
    assert scored["step"] == 2 and {"val-core/easy/acc/mean@1", "val-core/hard/acc/mean@1"} <= set(scored["scores"])
    config = Path(second["run_dir"], "hydra/attempt-1/.hydra/config.yaml").read_text()
    (began_with,) = set(re.findall(r"path: (\S+/inputs/weights-\w+)", config))
    user.run("python3", "-c", IS_THE_CHECKPOINT, "tiny", began_with, f"{first['run_dir']}/global_step_2")
    user.run("python3", "-c", IS_THE_CHECKPOINT, began_with, *(f"{second['run_dir']}/{end}" for end in MERGED))

    bob = User(cluster, "bob")
    fork = answer(bob, "fork", second["run_dir"], "--step=1", "actor_rollout_ref.actor.optim.lr=1e-4")
    assert f"{fork['run_dir']}/global_step_1/actor/optim_" in bob.finish(fork, timeout=900)
    assert '"actor/lr":0.0001' in Path(fork["run_dir"], "metrics/attempt-1.jsonl").read_text().replace(" ", "")
    assert real_verl.trained(fork) == [2] and bob.status(fork)["checkpoints"] == [1, 2]
    bob.finish(fork := answer(bob, "fork", first["run_dir"], "trainer.total_training_steps=3"), timeout=900)
    assert [row["step"] for row in bob.status(fork)["steps"]] == [3]


@pytest.mark.long
def test_a_pipeline_is_queued_and_followed_from_a_laptop(cluster):
    laptop = Laptop(cluster)
    try:
        laptop.new_project()
        laptop.write("jobs/staged.toml", staged.JOB.replace('"base"', f'"{staged.set_up(User(cluster)).dir}/base"'))
        laptop.write("sums.csv", "q,a\n1+1,2\n2+2,4\n")
        job = ("submit", "--site=bed", "staged", "--no-check")
        first = laptop.json(*job, "--name=first", "--set", 'slurm.options=["--hold"]')
        laptop.json(*job[:-1], "--name=second", *SECOND)
        laptop.json("eval", "second", "--after=second")
        cluster.run(["scontrol", "release", first["job_id"]], user="root", check=True)
        (scored,) = laptop.json("eval", "second", "--show", "--follow")
        assert scored["step"] == 2 and list(scored["scores"].values()) == [1022]
        (merge,), (evaluation,) = (run["tasks"] for run in laptop.json("status"))
        assert merge["model"] == f"{first['run_dir']}/merged/global_step_2" and evaluation["state"] == "COMPLETED"
    finally:
        cluster.run(["scancel", "--user=carol"], user="root")
        laptop.close()


@pytest.mark.long
@pytest.mark.parametrize("runtime", ["apptainer", "podman"])
def test_a_container_sees_a_teammates_model_and_what_before_training_exported(cluster, alice, image, runtime):
    bob = staged.set_up(User(cluster, "bob"))
    first = submit(bob, "first")
    with containers.engines(alice):
        software = {"file": str(image.archive), "activate": containers.light_ray(alice)}
        containers.site(alice, runtime, images={"verl": software})
        wrapper = ["bash", "-c", f'echo "it is $WORD"; exec python3 {containers.DOUBLES}/staged_verl.py "$@"', "-"]
        changes = (
            f"model=run:{first['run_dir']}",
            f"command={json.dumps(wrapper)}",
            f"mounts=['{containers.DOUBLES}']",
        )
        changes += ("""before_training=['export WORD="$(cat "$MODEL_PATH/model.safetensors") \\$x"']""",)
        second = alice.submit("staged", "--no-check", "--name=second", *(f"--set={c}" for c in changes), site="box")
        assert "it is 1002 $x" in alice.finish(second) and weights(second, 2) == 1004
        (scored,) = answer(alice, "eval", "second", "--step=0", "--follow")
        assert list(scored["scores"].values()) == [1002]
