"""A run's state is true where the trainer counts in its own way, and where the command returns before its work ends."""

from pathlib import Path

import pytest

from tests import verl_versions

ASYNC = Path(__file__).parent / "doubles" / "fully_async_verl.py"
DRIVER = """
import sys, time, ray
ray.init()
print("Total training steps: 2")
for step in 1, 2:
    time.sleep(2)
    print(f"step:{step} - reward:{step / 4}")
    if sys.argv[1:] == ["fail"]:
        sys.exit(7)
"""
SUBMIT = "ray job submit --no-wait -- python3 $PWD/driver.py"


def fully_async(user, *args):
    user.without_ray().write(
        "jobs/async.toml",
        f"""
        command = ["python3", "{ASYNC}"]
        [overrides]
        actor_rollout_ref.model.path = "none"
        data = {{ train_files = "none", val_files = "none" }}
        trainer = {{ total_epochs = 1, save_freq = 1 }}
        rollout.total_rollout_steps = 100
        """,
    )
    return user.submit("async", "--no-check", *args)


def reached(user, job):
    status = user.status(job)
    return status["state"], status["step"], status["total_steps"]


def test_the_stand_in_prints_what_the_fully_asynchronous_trainer_does():
    folder = verl_versions.package("0.9.1") / "experimental/fully_async_policy"
    source = "".join(file.read_text() for file in folder.glob("*.py"))
    phrases = ["Total rollout steps: ", "required_samples : ", "Streaming process completed"]
    for phrase in *(f"[FullyAsyncRollouter] {phrase}" for phrase in phrases), "total_train_steps: ":
        assert f'"{phrase}' in source and phrase in ASYNC.read_text()


def test_a_fully_asynchronous_run_counts_weight_versions_across_a_requeue(user):
    job = fully_async(user, "+hold=1")
    user.wait_for(job, "holding")
    user.run("scontrol", "requeue", job["job_id"])
    user.wait_for(job, "Total rollout steps", times=2)
    user.finish(job)
    assert reached(user, job) == ("COMPLETED", 3, 3)
    assert {event["total_steps"] for event in user.events(job) if "total_steps" in event} == {3}


def test_a_fully_asynchronous_run_has_failed_if_its_rollouter_did_and_is_resumed_to_its_last_step(user):
    job = fully_async(user, "+crash=1", "trainer.total_training_steps=500")
    user.finish(job, "FAILED", 1)
    assert reached(user, job) == ("FAILED", 1, 3)
    user.rlslurm("resume", "--no-check", "--follow", job["run"])
    assert reached(user, job) == ("COMPLETED", 3, 3)


def test_a_fully_asynchronous_run_with_too_few_samples_for_a_step_has_failed(user):
    log = user.finish(fully_async(user, "rollout.total_rollout_steps=3"), "FAILED", 1)
    assert "raise rollout.total_rollout_steps" in log


def test_a_wrapper_that_hides_the_trainers_crash_does_not_complete_the_run(user):
    wrapper = ("--set", 'command=["bash", "-c", "python3 -m absent; echo done"]')
    log = user.finish(fully_async(user, *wrapper, "trainer.total_training_steps=2"), "FAILED", 1)
    assert "before it logged a training step" in log
    user.finish(fully_async(user, "--set", 'command=["true"]', "trainer.total_training_steps=2"))


def command(user, text, *args):
    user.write("driver.py", DRIVER)
    user.write("run.sh", text)
    user.write("jobs/job.toml", 'workload = "ray"\ncommand = ["bash", "run.sh"]')
    return user.submit("job", "--set", f"ray.dashboard={str('ray job' in text).lower()}", *args)


@pytest.mark.long
@pytest.mark.parametrize(
    "text",
    [
        SUBMIT,
        SUBMIT.replace("--no-wait ", ""),
        "python3 driver.py &",
        "sleep 600 & python3 -c 'import time, ray; ray.init(); time.sleep(2)'; (sleep 3; python3 driver.py) &",
        "sleep 600 & python3 driver.py",
    ],
)
def test_work_that_outlasts_its_command_is_waited_for(user, text):
    job = command(user, text)
    assert user.finish(job, timeout=200).count("step:2 - reward:0.5") == 1
    assert reached(user, job) == ("COMPLETED", 2, 2)
    user.assert_nothing_left()


@pytest.mark.parametrize(
    "text", [f"{SUBMIT} fail", pytest.param("nohup python3 driver.py fail >train.log 2>&1 &", marks=pytest.mark.long)]
)
def test_its_failure_fails_the_run(user, text):
    job = command(user, text)
    assert "step:1 - reward:0.25" in user.finish(job, "FAILED", 7)
    assert reached(user, job) == ("FAILED", 1, 2)


def test_a_program_in_the_background_that_fails_before_it_reaches_ray_fails_the_run(user):
    job = command(user.without_ray(), "(sleep 2; python3 -c 'import absent') >train.log 2>&1 &")
    assert "No module named 'absent'" in user.finish(job, "FAILED", 1)


def test_a_server_that_a_trainer_leaves_behind_is_not_waited_for(user):
    job = command(user.without_ray(), "sleep 600 & echo 'step:1 - reward:1'")
    assert "waiting for its" not in user.finish(job, timeout=100)
    user.assert_nothing_left()
