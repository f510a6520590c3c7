"""Data in real jobs: linked shards in a container, and validation sets in real verl."""

import json
from pathlib import Path

import pytest

from tests.cluster import containers, real_verl

image = pytest.fixture(scope="module")(containers.publish)
COUNT = """
import os, pyarrow.parquet
print("rows:", pyarrow.parquet.read_metadata(os.environ["DATA_PATH"] + "/train.parquet").num_rows)
open("written", "w")
"""


def linked_shards(user, count):
    """A job whose data is links to files in a folder each, beside the project."""
    shards = user.write("shards/test.csv", "question,answer\nlast,#### 1\n").parent
    for n in range(count):
        (blob := user.dir.parent / f"{user.dir.name}-{n:064x}").mkdir()
        (blob / "x.csv").write_text(f"question,answer\n{n}?,#### {n}\n")
        (shards / f"train-{n:05}.csv").symlink_to(blob / "x.csv")
    user.program(COUNT, toml='data.source = "shards"')


def in_apptainer(user, image):
    software = {"file": str(image.archive), "activate": containers.light_ray(user)}
    containers.site(user, "apptainer", images={"ray": software})


def test_a_container_reads_a_folder_of_many_links_and_can_still_write_to_the_project(user, image):
    linked_shards(user, 1500)
    in_apptainer(user, image)
    log = user.finish(user.submit("job", site="box"))
    assert "rows: 1500" in log and "train-00004.csv and 1,495 more" in log


@pytest.mark.long
def test_real_verl_heads_each_sets_score_with_its_name_and_scores_it_as_the_training_rows(user):
    real_verl.set_up(user)
    user.write("math.csv", "problem,solution\n" + "".join(f"{n}+1?,So \\boxed{{{n + 1}}}.\n" for n in range(9)))
    for name in "aime24", "hard", "new", "other":
        user.write(f"{name}.jsonl", '{"Problem": "0+1?", "Answer": 1}\n{"Problem": "' + name + '?", "Answer": 2}')
    user.write(
        "jobs/math.toml",
        """
        extends = "tiny"
        [data]
        source = "math.csv"
        name = "lighteval/MATH"
        prompt = "{problem}"
        answer = "solution"
        extract = "boxed"
        validation = [
          { source = "aime24.jsonl", name = "aime24", prompt = "{Problem}", answer = "Answer" },
          { source = "hard.jsonl", prompt = "{Problem}", answer = "Answer" },
        ]
        [overrides]
        reward.custom_reward_function.path = "null"
        trainer.total_training_steps = 1
        """,
    )
    job = user.submit("math", "--name", "math", "--set", "prepare.where=inline")
    assert "1 dropped" in user.finish(job, timeout=900)
    step = json.loads(Path(job["run_dir"], "metrics/attempt-1.jsonl").read_text().splitlines()[-1])["data"]
    # verl has no reward for "hard", and its reward for aime24 gives a wrong answer -1.
    assert [step[f"val-aux/{name}/reward/mean@1"] for name in ("aime24", "hard")] == [0, 0]
    assert {key.split("/")[1] for key in step if key.startswith("val-core/")} == {"aime24", "hard"}

    words = (
        "--data",
        "new.jsonl",
        "--data",
        "other.jsonl",
        "--set",
        "data.prompt=Problem",
        "--set",
        "data.answer=Answer",
    )
    done = user.rlslurm("eval", "math", *words, "--no-array", "--follow", "--json", timeout=900)
    assert "new is scored as lighteval/MATH" in done.stderr
    (found,) = json.loads(done.stdout)
    assert {key.split("/")[1] for key in found["scores"] if key.startswith("val-core/")} == {"new", "other"}
