"""The Python API, and chains of runs, under both schedulers."""

import re

import pytest

from tests.support import ROOT

TRAINER = """
    import os, sys, time
    while os.path.exists("hold"):
        time.sleep(0.1)
    print("step:1 - reward:0.5")
    sys.exit(3 if "fail=1" in sys.argv else 0)
"""
PROGRAM = """
    import pathlib, pytest
    from rlslurm import api

    hold = pathlib.Path("hold")
    hold.touch()
    plan = api.plan("bed", "job")
    assert not [finding for finding in api.check(plan) if finding.level == "error"]
    first = api.submit(plan, name="first")
    second = api.submit(api.plan("bed", "job", "fail=1", set=["recovery.retries=0"]), after=[first])
    third = api.submit(plan, after=[second.run])
    assert pathlib.Path(first.run_dir, "job.sbatch").read_text() == api.render(plan)
    with pytest.raises(TimeoutError):
        api.wait("first", timeout=1)
    assert api.status(second).state == "PENDING"
    hold.unlink()

    assert api.wait(first).state == "COMPLETED" and api.metrics(first) == [{"step": 1, "reward": 0.5}]
    assert (api.wait(second).state, api.status(second).exit_code) == ("FAILED", 3)
    assert (api.wait(third).state, api.status(third).attempt) == ("CANCELLED", 0), api.status(third)
    with pytest.raises(api.InputError, match="is FAILED, so nothing can follow it"):
        api.submit(plan, after=[second])
"""


@pytest.mark.long
@pytest.mark.parametrize("scheduler", ["slurm", "local"])
def test_a_chain_of_runs_goes_on_after_a_success_and_stops_at_a_failure(user, scheduler):
    site = user.dir / "site_configs/bed.toml"
    site.write_text(f'scheduler = "{scheduler}"\n{site.read_text()}')
    user.program(TRAINER)
    user.run("python3", user.write("chain.py", PROGRAM))


def test_the_manual_names_every_function_of_the_api():
    from rlslurm import api

    documented = re.findall(r"^\| `(\w+)\(", (ROOT / "docs/reference/python.md").read_text(), re.MULTILINE)
    assert sorted(documented) == [name for name in api.__all__ if name.islower()]
