"""The submitit executor on real Slurm, in real Apptainer and Podman."""

import json
import sys

import pytest

from tests.cluster import containers
from tests.cluster.containers import REFERENCE, site
from tests.cluster.harness import wait_until
from tests.cluster.user import User

image = pytest.fixture(scope="module")(containers.publish)

MAIN = """
    import json, os, pathlib, submitit
    from rlslurm.executor import RlslurmExecutor

    def look(number):
        print("looking at", number)
        return {
            "share": 6 // number,
            "note": pathlib.Path("/opt/note").read_text().strip(),
            "colour": os.environ["COLOUR"],
            "submitit": submitit.__file__,
            "rank": submitit.JobEnvironment().global_rank,
        }

    executor = RlslurmExecutor("calls/%j", site="box")
    good, bad = executor.map_array(look, [2, 0])
    seen = [good.result()]
    executor.update_parameters(nodes=2, time=3)
    both = executor.submit(look, 3)
    seen += both.results()
    print(json.dumps({"seen": seen, "id": good.job_id, "out": good.stdout(), "error": str(bad.exception())}))
"""


@pytest.mark.long
@pytest.mark.parametrize("runtime", ["apptainer", "podman"])
def test_functions_run_in_the_sites_image_and_give_their_values_back(user, image, runtime):
    with containers.engines(User(user.cluster, directory="it's a project")) as alice:
        alice.env["APPTAINER_NOHTTPS"] = "1"
        software = {"ray": {"reference": REFERENCE, "setup": ["echo built >/opt/note"]}}
        site(alice, runtime, images=software, env={"COLOUR": "site"}, prepare={"where": "job"})
        alice.write("main.py", MAIN)
        done = alice.run(sys.executable, "main.py")
        report = json.loads(done.stdout)
        assert [(seen["share"], seen["rank"]) for seen in report["seen"]] == [(3, 0), (2, 0), (2, 1)]
        for seen in report["seen"]:
            assert (seen["note"], seen["colour"]) == ("built", "site")
            assert seen["submitit"].startswith(f"{alice.dir}/calls/kit-")
        assert report["id"].endswith("_0") and "looking at 2" in report["out"]
        assert "ZeroDivisionError" in report["error"]
        assert done.stderr.count("without accelerators") == 1
        wait_until(lambda: not alice.run("squeue", "-h", "--me").stdout, 60, "the queue to empty")
        containers.assert_nothing_left(alice)


@pytest.mark.long
def test_auto_executor_takes_it_only_by_name_and_a_cancelled_job_leaves_nothing(user):
    user.write("helper.py", "import time\ndef hold(file):\n    open(file, 'w').close()\n    time.sleep(600)")
    user.program("", toml='code.paths = ["helper.py"]')
    program = """
        import os, submitit, helper
        assert submitit.AutoExecutor.which() == "slurm"
        executor = submitit.AutoExecutor("calls", cluster="rlslurm", rlslurm_site="bed", rlslurm_job="job")
        executor.update_parameters(timeout_min=7, name="mine")
        print(executor.submit(helper.hold, os.path.abspath("holding")).job_id)
        open("helper.py", "w").write("raise ImportError('this edit came after the snapshot')")
    """
    job = user.run(sys.executable, user.write("main.py", program)).stdout.strip()
    wait_until((user.dir / "holding").exists, 120, "the function to start")
    assert user.run("squeue", "-h", "-j", job, "-o", "%j %l").stdout == "mine 7:00\n"
    assert json.loads(user.rlslurm("status", "--json").stdout) == []
    user.run("scancel", job)
    assert user.cluster.wait_job(job)[0] == "CANCELLED"
    user.assert_nothing_left()
