"""Sweeps and evaluations on real Slurm and on one host: with a stand-in, and with real verl."""

import json
from pathlib import Path

import pytest

from tests.cluster import real_verl
from tests.cluster.harness import wait_until
from tests.cluster.laptop import Laptop
from tests.cluster.user import LIGHT_RAY, SMALL

TRAINER = Path(__file__).parent / "doubles" / "scored_verl.py"
JOB = f"""
    command = ["python3", "{TRAINER}"]
    code.paths = ["bonus.py"]
    [overrides]
    actor_rollout_ref.model.path = "none"
    data = {{ train_files = "none", val_files = "none" }}
"""
ACCURACY = "val-core/sums/acc/mean@1"
MAPPING = ("--set", "data.prompt=q", "--set", "data.answer=a")


@pytest.fixture
def alice(user):
    user.write("jobs/scored.toml", JOB)
    user.write("bonus.py", "POINTS = 100")
    user.write("it's new.csv", "\ufeffq;a\r\n1+1;2\r\n\r\n2+2;4\r\n3+3;6\r\n")
    return user.without_ray()


def answer(user, *args, **options):
    return json.loads(user.rlslurm(*args, "--json", **options).stdout)


def contents(folder):
    return {file: (file.lstat().st_mtime_ns, file.lstat().st_size) for file in Path(folder).rglob("*")}


def scores(found, key=ACCURACY):
    return [(item["step"], item["scores"].get(key)) for item in found]


def test_a_sweep_is_ranked_and_its_best_run_is_scored_by_an_array_on_its_own_code(alice):
    first, second = answer(alice, "sweep", "--site", "bed", "scored", "+rate=1,3", "--no-check", "--name", "rates")
    alice.write("bonus.py", "POINTS = -1")
    for job in first, second:
        alice.finish(job)
    ranked = answer(alice, "status", "rates")
    assert [(run["rank"], run["run"], run["score"]) for run in ranked] == [(1, "rates-2", 106), (2, "rates-1", 102)]

    before = contents(second["run_dir"])
    queued = answer(alice, "eval", "rates-2", "--step", "all", "--data", "it's new.csv", *MAPPING)
    array = queued[0]["job_id"].partition("_")[0]
    assert [(item["job_id"], item["state"]) for item in queued] == [(f"{array}_{n}", "PENDING") for n in (0, 1)]
    found = answer(alice, "eval", "rates-2", "--show", "--follow")
    assert scores(found) == [(1, 103), (2, 106)] and scores(found, "val-aux/rows") == [(1, 3), (2, 3)]
    assert "building" not in Path(found[0]["log"]).read_text(), "the data was converted while holding devices"
    assert answer(alice, "eval", "rates-2", "--step", "1,2", "--data", "it's new.csv", *MAPPING) == found
    assert contents(second["run_dir"]) == before
    assert [run["run"] for run in answer(alice, "status")] == ["rates-1", "rates-2"]
    alice.cluster.wait_job(array)
    alice.assert_nothing_left()


@pytest.mark.long
@pytest.mark.parametrize("scheduler", ["slurm", "local"])
def test_a_capped_sweep_and_its_evaluations_can_be_cancelled_and_taken_up_again(alice, scheduler):
    # The local scheduler puts rlslurm's own programs first, and the real `ray` is one of them.
    light = f'environments.verl.activate = ["PATH={LIGHT_RAY}:$PATH"]'
    alice.write("site_configs/bed.toml", f'scheduler = "{scheduler}"\n{light}\n{SMALL}')
    host = "ctl" if scheduler == "slurm" else "n1"

    def ask(*args, **options):
        return answer(alice, *args, host=host, **options)

    def states(*args):
        return sorted(item["state"] for item in ask(*args))

    hold = alice.write("hold", "")
    jobs = ask("sweep", "--site", "bed", "scored", "+rate=1,2,3", "--no-check", "--max-running", 1)
    alice.wait_for(jobs[0], "phase train")
    assert states("status", "sweep1") == ["PENDING", "PENDING", "RUNNING"]
    alice.rlslurm("cancel", "sweep1", host=host)
    wait_until(lambda: set(states("status", "sweep1")) <= {"CANCELLED", "UNKNOWN"}, 90, "the sweep to end")
    assert not any("phase" in alice.log(job) for job in jobs[1:])
    hold.unlink()
    alice.rlslurm("resume", "sweep1", host=host)
    wait_until(lambda: states("status", "sweep1") == ["COMPLETED"] * 3, 300, "the sweep to finish")
    spans = sorted(
        (events[-1]["time"], max(e["time"] for e in events if e["event"] == "start"))
        for events in map(alice.events, jobs)
    )
    assert all(end <= start for (end, _), (_, start) in zip(spans, spans[1:], strict=False))
    assert [run["score"] for run in ask("status", "sweep1")] == [106, 104, 102]

    hold = alice.write("hold", "")
    evaluate = ("eval", "sweep1-1", "--step", "0,1,2", "--max-running", 1)
    first = ask(*evaluate)[0]
    alice.wait_for(first, "phase train")
    assert states("eval", "sweep1-1", "--show") == ["PENDING", "PENDING", "RUNNING"]
    alice.rlslurm("eval", "sweep1-1", "--cancel", host=host)
    assert {item["state"] for item in ask("eval", "sweep1-1", "--show", "-f", status=1)} <= {"CANCELLED", "UNKNOWN"}
    ask(*evaluate, "--no-array")
    Path(jobs[0]["run_dir"], "global_step_2/actor").rename(alice.dir / "deleted")
    hold.unlink()
    found = ask("eval", "sweep1-1", "--show", "-f", status=1)
    assert scores(found) == [(0, 100), (1, 101), (2, None)] and "has been deleted" in found[2]["reason"]
    print(alice.rlslurm("eval", "sweep1-1", "--show", host=host).stdout)


@pytest.mark.long
def test_real_verl_is_swept_and_two_checkpoints_score_what_they_scored_in_training(user):
    real_verl.set_up(user)
    lr = "actor_rollout_ref.actor.optim.lr"
    short = ("trainer.total_training_steps=2", "trainer.save_freq=1", "trainer.test_freq=1", "--set", "wandb=true")
    grid = (f"{lr}=1e-7,3e-3", "--seeds", 7, "--max-running", 1, "--metric", "val-aux/openai/gsm8k/likeness/mean@1")
    jobs = answer(user, "sweep", "--site", "bed", "tiny", *grid, *short)
    for job in jobs:
        user.finish(job, timeout=1200)
    print(user.rlslurm("status", "sweep1").stdout)
    best, other = answer(user, "status", "sweep1")
    assert best["score"] > other["score"] and (best["seed"], best["score_step"]) == (7, 2)

    (moved,) = (job for job in jobs if job["values"][lr] == "3e-3")
    trained = {row["step"]: row[best["metric"]] for row in user.status(moved)["steps"]}
    assert trained[1] != trained[2], "these scores could not tell the checkpoints apart"
    before = contents(moved["run_dir"])
    found = answer(user, "eval", moved["run"], "--step", "1,2", "--max-running", 1, "--follow", timeout=1800)
    print(user.rlslurm("eval", moved["run"], "--show").stdout)
    assert dict(scores(found, best["metric"])) == pytest.approx(trained)
    assert contents(moved["run_dir"]) == before
    assert not list(user.dir.glob("checkpoints/tasks/eval-*/wandb"))


@pytest.mark.long
def test_a_sweep_and_its_evaluation_work_from_a_laptop(cluster):
    laptop = Laptop(cluster)
    try:
        laptop.new_project()
        laptop.write("jobs/scored.toml", JOB)
        laptop.write("bonus.py", "POINTS = 100")
        laptop.write("new.csv", "q,a\n1+1,2\n")
        laptop.json("sweep", "--site", "bed", "scored", "+rate=1,3", "--no-check", "--max-running", "1")
        laptop.write("bonus.py", "POINTS = -1")
        laptop.rlslurm("logs", "-f", "sweep1-2")
        assert [run["score"] for run in laptop.json("status", "sweep1")] == [106, 102]
        found = laptop.json("eval", "sweep1-2", "--step", "all", "--data", "new.csv", *MAPPING, "--follow")
        assert scores(found) == [(1, 103), (2, 106)] and scores(found, "val-aux/rows") == [(1, 1), (2, 1)]
    finally:
        cluster.run(["scancel", "--user=carol"], user="root")
        laptop.close()
