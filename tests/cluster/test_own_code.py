"""A job's own reward, package, fork, pip packages and CSV, on the cluster."""

import json
import zipfile
from pathlib import Path

import pytest

from tests.cluster import containers, real_verl
from tests.cluster.containers import reported
from tests.cluster.user import User

image = pytest.fixture(scope="module")(containers.publish)
SHEET = "problem;solution\r\n" + "".join(f"What is {n} and one?;{n + 1:03}\r\n" for n in range(24))
DATA = '[data]\nsource = "sums.csv"\nprompt = "Q: {problem}"\nanswer = "solution"\nheld_out = 4\n'
REWARD = """
    from grading import LEVEL

    def score(data_source, solution_str, ground_truth, extra_info, bonus):
        assert (data_source, len(ground_truth)) == ("sums", 3) and extra_info["problem"]
        return LEVEL + bonus + len(solution_str) % 7 / 1000
"""
CODE = '[code]\nreward = "reward.py:score"\nreward_kwargs.bonus = 0.25\n'
# A fork whose trainer does what verl does with a reward: a Ray worker loads it by the path in its config.
TRAINER = """
    import json, os, runpy, sys
    import ray
    from hydra.core.override_parser.overrides_parser import OverridesParser

    given = {item.key_or_group: item.value() for item in OverridesParser.create().parse_overrides(sys.argv[1:])}

    @ray.remote(num_cpus=0)
    def look():
        import extra, pyarrow.parquet, verl
        key, row = "reward.custom_reward_function", pyarrow.parquet.read_table(given["data.train_files"]).to_pylist()[0]
        function = runpy.run_path(given[f"{key}.path"])[given[f"{key}.name"]]
        sample = (row["data_source"], "", row["reward_model"]["ground_truth"], row["extra_info"])
        reward = function(*sample, bonus=given[f"{key}.reward_kwargs.bonus"])
        return [reward, verl.__doc__, extra.__doc__, open("notes.txt").read()]

    ray.init()
    nodes = [{"node:" + node["NodeManagerAddress"]: 0.01} for node in ray.nodes()]
    print("REPORT", json.dumps(ray.get([look.options(resources=node).remote() for node in nodes])))
    open("written.txt", "w").close()
"""


def own_files(user, level):
    user.write("reward.py", REWARD.replace("LEVEL +", f"LEVEL + {level * 10} +"))
    user.write("grading/__init__.py", f"LEVEL = {level}")


def wheels(user):
    """`extra` needs a package that is nowhere else, and one that the base has but this index does not."""
    for name, needs in (("extra", ["lacking", "msgspec"]), ("lacking", [])):
        with zipfile.ZipFile(user.write(f"wheels/{name}-1-py3-none-any.whl", ""), "w") as wheel:
            wheel.writestr(f"{name}.py", '"from pip"\nimport lacking')
            lines = "".join(f"Requires-Dist: {need}\n" for need in needs)
            wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{lines}")
            wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    return 'pip = ["extra==1"]\n[env]\nPIP_NO_INDEX = 1\nPIP_CONFIG_FILE = "/dev/null"\nPIP_FIND_LINKS = "wheels"\n'


def submit_then_edit(user, *args, edit, **options):
    """The job is held in the queue while its files change."""
    job = user.submit(*args, "--set", 'slurm.options=["--hold"]', "--set", "prepare.where=inline", **options)
    edit()
    user.run("scontrol", "release", job["job_id"])
    return job


def with_a_fork(user):
    def write(level):
        own_files(user, level)
        user.write("fork/verl/__init__.py", f'"fork {level}"')
        user.write("notes.txt", f"live {level}")

    write(1)
    user.write("fork/verl/trainer/main_ppo.py", TRAINER)
    user.write("sums.csv", SHEET)
    user.write("model/config.json", "{}")
    code = f'{CODE}verl = "fork"\nverl_version = "0.9.1"\n{wheels(user)}'
    user.write("jobs/own.toml", f'extends = "grpo-smollm2-135m"\nmodel = "model"\n{DATA}{code}')
    return write


@pytest.mark.long
def test_edits_after_submit_change_nothing_and_plain_sbatch_uses_the_checkout(user):
    user = User(user.cluster, directory="it's a project")
    write = with_a_fork(user)
    job = submit_then_edit(user, "own", edit=lambda: write(2))
    assert reported(user.finish(job)) == [[11.25, "fork 1", "from pip", "live 2"]]
    run = Path(job["run_dir"])
    assert "LEVEL = 1" in (run / "code/grading/__init__.py").read_text()
    assert [path.name for path in (run / "work").iterdir()] == ["written.txt"]
    (layer,) = containers.cached(user)
    assert sorted(file.name for file in layer.glob("*.py")) == ["extra.py", "lacking.py"]

    resumed = json.loads(user.rlslurm("resume", run, "--json").stdout)
    user.rlslurm("render", "--site", "bed", "own", "-o", "own.sbatch")
    plain = {"job_id": user.run("sbatch", "--parsable", "-o", "log", "own.sbatch").stdout.strip()}
    user.run("scontrol", "release", resumed["job_id"])
    assert reported(user.finish(resumed)) == [[11.25, "fork 1", "from pip", "live 2"]]
    log = user.finish(plain | {"log": user.dir / "log"})
    assert reported(log) == [[22.25, "fork 2", "from pip", "live 2"]] and f"using {layer}" in log
    user.assert_nothing_left()


@pytest.mark.long
@pytest.mark.parametrize("runtime", ["apptainer", "podman", "docker"])
def test_a_container_sees_the_snapshot_and_the_pip_layer(user, image, runtime):
    with containers.engines(user):
        write = with_a_fork(user)
        containers.site(user, runtime, images={"verl": {"file": str(image.archive)}})
        job = submit_then_edit(user, "own", site="box", edit=lambda: write(2))
        assert reported(user.finish(job)) == [[11.25, "fork 1", "from pip", "live 2"]]


@pytest.mark.long
def test_real_verl_trains_on_a_csv_with_the_reward_as_it_was_submitted(user):
    real_verl.set_up(user)
    own_files(user, 1)
    user.write("sums.csv", SHEET)
    user.write("jobs/own.toml", f'extends = "tiny"\n{DATA}{CODE}')
    shown = json.loads(user.rlslurm("preview", "--site", "bed", "own", "--json").stdout)
    first = shown["rows"][0]  # Row 0 is among those held out.
    assert "Q: What is 1 and one?" in first["text"] and first["empty"]["score"] == 11.25

    job = submit_then_edit(user, "own", "trainer.total_training_steps=2", edit=lambda: own_files(user, 2))
    user.finish(job, timeout=1200)
    steps = user.status(job)["steps"]
    assert [step["critic/score/mean"] for step in steps] == pytest.approx([11.25, 11.25], abs=0.01)
    assert any(name.startswith("val-core/sums/") for name in steps[-1])
