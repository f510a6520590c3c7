"""The RLinf workload: its overrides, its sizes and its checkpoints."""

import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlslurm.config.settings import Request
from rlslurm.errors import InputError
from rlslurm.runner import hydra
from rlslurm.runner.job import Job
from rlslurm.script.plan import make_plan
from rlslurm.workloads.rlinf.checkpoints import checkpoints
from rlslurm.workloads.rlinf.node import Trainer
from rlslurm.workloads.rlinf.sizes import BATCH, CHUNK, ENVS, EPOCHS, EVAL_ENVS, GROUP, MICRO, STEPS
from tests.support import cli, write


@pytest.fixture(autouse=True)
def site(project):
    write("site_configs/amd.toml", '[node]\ndevices = 8\n[environments.rlinf]\nsource = "/opt/RLinf"\n')


def work(*overrides, job="libero-grpo", sets=(), smoke=False):
    return make_plan(Request("amd", job, tuple(sets), overrides, smoke)).work


def values(*overrides, **options):
    return {override.key: override.value for override in work(*overrides, **options).overrides}


def sizes(*overrides, **options):
    found = values(*overrides, **options)
    return [found.get(key) for key in (ENVS, GROUP, EPOCHS, BATCH, MICRO)]


@pytest.mark.parametrize(
    ("job", "nodes", "expected"),
    [
        ("libero-grpo", 1, [64, 8, 16, 16384, 32]),
        ("libero-grpo", 2, [128, 8, 8, 16384, 32]),
        ("libero-grpo", 3, [192, 8, 6, 12288, 32]),
        ("libero-ppo", 1, [64, 1, 16, 16384, 32]),
        ("libero-ppo", 2, [64, 1, 16, 16384, 32]),
    ],
)
def test_sizes_follow_the_devices(job, nodes, expected):
    assert sizes(job=job, sets=[f"nodes={nodes}"]) == expected
    assert values(job=job, sets=[f"nodes={nodes}"])["cluster.num_nodes"] == nodes


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(st.integers(1, 40), st.integers(1, 16), st.integers(2, 12), st.integers(1, 3), st.booleans())
def test_derived_sizes_keep_every_rule_of_rlinf(nodes, devices, group, stages, smoke):
    found = values(
        f"algorithm.group_size={group}",
        f"rollout.pipeline_stage_num={stages}",
        "runner.val_check_interval=5",
        sets=[f"nodes={nodes}", f"node.devices={devices}"],
        smoke=smoke,
    )
    ranks = nodes * devices
    assert found[ENVS] % (ranks * stages * group) == 0 and found[ENVS] > 0
    assert found[EVAL_ENVS] % (ranks * stages) == 0 and found[EVAL_ENVS] > 0
    assert found[BATCH] % (ranks * found[MICRO]) == 0
    assert found[ENVS] * found[EPOCHS] * found[STEPS] // found[CHUNK] % found[BATCH] == 0


def test_a_given_size_is_kept_and_the_others_fit_around_it():
    assert sizes(f"{ENVS}=256") == [256, 8, 4, 16384, 32]
    assert sizes(f"{BATCH}=128") == [64, 8, 16, 128, 16]
    assert sizes(f"{GROUP}=1", sets=["nodes=2"]) == [64, 1, 16, 16384, 32]


def test_evaluation_drops_the_environments_that_do_not_divide():
    assert EVAL_ENVS not in values()
    assert values("runner.val_check_interval=5")[EVAL_ENVS] == 496


@pytest.mark.parametrize(
    ("overrides", "arithmetic", "fix"),
    [
        ([f"{ENVS}=64"], f"16 (devices) × 8 ({GROUP}) = 128", f"{ENVS}=128"),
        ([f"{BATCH}=256", f"{MICRO}=32"], f"16 (devices) × 32 ({MICRO}) = 512", f"{BATCH}=512"),
        ([f"{STEPS}=500"], f"8 ({CHUNK}) = 8", f"{STEPS}=504"),
        ([f"{BATCH}=12288"], f"128 ({ENVS}) × 8 ({EPOCHS}) × 512 ({STEPS}) ÷ 8 ({CHUNK}) = 65536", f"{BATCH}=8192"),
        ([f"{MICRO}=48"], "a rollout of 65536 samples", f"{MICRO}=32"),
        (["runner.val_check_interval=5", f"{EVAL_ENVS}=500"], "16 (devices) = 16", f"{EVAL_ENVS}=512"),
        (["runner.val_check_interval=2"], "2 (runner.val_check_interval) = 2", "runner.save_interval=6"),
    ],
)
def test_a_size_that_breaks_a_rule_is_refused_with_the_arithmetic_and_a_fix_that_works(overrides, arithmetic, fix):
    with pytest.raises(InputError) as caught:
        work(*overrides, sets=["nodes=2"])
    assert arithmetic in str(caught.value) and "comes from the command line" in str(caught.value)
    assert caught.value.fix == fix
    assert fix in map(str, work(*overrides, fix, sets=["nodes=2"]).overrides)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([f"{ENVS}=0"], "not a whole number above zero"),
        ([f"{MICRO}=many"], "not a whole number above zero"),
        (["cluster.num_nodes=2"], "the job has 1 node"),
        (["runner.logger.experiment_name=a/b"], "would hide the checkpoints"),
        (["--set", "rlinf.config="], "names no RLinf config"),
        (["--set", "model="], "names no model"),
        (["--set", "environments.rlinf.source="], "[environments.rlinf] source"),
    ],
)
def test_a_job_that_cannot_run_is_refused(words, message):
    assert message in cli("render", "--site", "amd", "libero-grpo", *words, status=2).output


def test_sizes_that_only_hydra_knows_are_left_alone():
    assert sizes("++cluster.component_placement.env=0-3") == [None] * 5
    assert sizes(f"{ENVS}=${{oc.env:ENVS}}")[2:] == [None] * 3


@pytest.mark.parametrize(("job", "expected"), [("libero-grpo", [64, 8, 1, 128, 16]), ("libero-ppo", [8, 1, 1, 16, 2])])
def test_smoke_is_two_short_steps_of_one_group_a_device(job, expected):
    assert sizes(job=job, smoke=True) == expected
    assert values(job=job, smoke=True)[STEPS] == 16
    assert (work(job=job, smoke=True).total_steps, work(job=job).total_steps) == (2, 1000)


def test_smoke_beats_a_job_file_but_not_the_command_line():
    write("jobs/big.toml", f'extends = "libero-grpo"\n[overrides]\n{ENVS} = 512\n{BATCH} = 32768\n')
    assert sizes(job="big", smoke=True) == [64, 8, 1, 128, 16]
    assert sizes(f"{ENVS}=128", job="big", smoke=True) == [128, 8, 1, 256, 32]


def test_ppo_has_the_value_head_that_its_loss_needs():
    found = values(job="libero-ppo")
    keys = ("algorithm.adv_type", "algorithm.loss_type", "actor.model.add_value_head", "algorithm.filter_rewards")
    assert [found[key] for key in keys] == ["gae", "actor_critic", True, False]


def test_a_model_path_of_the_users_serves_the_rollout_too_and_nothing_is_downloaded():
    assert work().model == "Haozhan72/Openvla-oft-SFT-libero10-traj1"
    assert work("actor.model.model_path=/m").model == ""
    assert values("actor.model.model_path=/m")["rollout.model.model_path"] == "${actor.model.model_path}"


def test_the_log_path_names_the_run_directory():
    assert work("runner.logger.log_path=/runs/a").run_dir == "/runs/a"
    assert "runner.logger.log_path" not in values("runner.logger.log_path=/runs/a")


def test_the_dashboard_is_on_unless_the_site_turns_it_off():
    assert work().variables["SITE_DASHBOARD"] is True
    assert work(sets=["ray.dashboard=false"]).variables["SITE_DASHBOARD"] is False


def test_progress_gives_the_step_and_the_total():
    matches = re.finditer(Trainer.progress, "│ Global Step:   12/1000 │ Progress: ░░ │   1.2% │")
    assert [(match.lastgroup, match[match.lastgroup]) for match in matches] == [("step", "12"), ("total_steps", "1000")]


def test_script_and_status_agree_on_the_last_whole_checkpoint(project):
    run = project / "a run [1]"

    def resumes_from():
        words = Trainer(Job({"RUN_DIR": [str(run)], "JOB_RLINF_CONFIG": ["a"]})).command().words
        return hydra.given(words, "runner.resume_dir")

    run.mkdir()
    assert (checkpoints(run), resumes_from()) == ([], "")
    for step in ("9", "10", "2", "12.old", "013"):
        write(run / f"x/checkpoints/global_step_{step}/actor/dcp_checkpoint/.metadata", "whole")
    for unfinished in ("__0_0.distcp", ".metadata.tmp"):
        write(run / "x/checkpoints/global_step_11/actor/dcp_checkpoint" / unfinished, "half")
    assert (checkpoints(run), resumes_from()) == ([2, 9, 10], f"{run}/x/checkpoints/global_step_10")
