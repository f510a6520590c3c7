"""The checks for a site on another host."""

from rlslurm import api
from tests.support import write


def test_only_an_input_that_will_be_sent_may_be_missing_on_the_host(ssh, scene):
    write(ssh / ".bash_profile", f"PATH={scene.bin}:$PATH")
    scene.answer("sbatch", "")
    write("site_configs/far.toml", 'extends = "sunk"\nhost = "far"\nstorage.root = "~/store"')
    write("data/train.csv", "question,answer\n1+1,#### 2\n")
    plan = api.plan("far", "grpo-qwen3-8b", set=["data.source=./data", "images.verl.file=/nowhere/data/verl.sqsh"])
    missing = [finding.problem for finding in api.check(plan) if "does not exist" in finding.problem]
    assert missing == ["the image /nowhere/data/verl.sqsh does not exist"]
