"""Imported jobs, on real Slurm."""

import json
import sys

import pytest

from tests.cluster import real_verl
from tests.importer import oracle
from tests.importer.test_command import page
from tests.support import ROOT

NOTES_ITS_CALL = f"""
    import json, os, runpy, sys
    json.dump([sys.argv[1:], os.environ["VLLM_USE_V1"]], open(os.environ["SLURM_SUBMIT_DIR"] + "/call.json", "w"))
    runpy.run_path("{ROOT}/tests/cluster/doubles/quick_verl.py")
"""
ROWS = """
import datasets
row = {"data_source": "openai/gsm8k", "reward_model": {"ground_truth": "2"}, "extra_info": {"index": 0}}
for name in "train", "test":
    rows = [row | {"prompt": [{"role": "user", "content": f"{name} {n} + 1?"}]} for n in range(8)]
    datasets.Dataset.from_list(rows).to_parquet(f"data/{name}.parquet")
"""


def test_the_trainer_gets_from_the_manuals_job_what_it_gets_from_the_script(user):
    user.without_ray().write("verl/__init__.py", "")
    user.write("verl/trainer/main_ppo.py", NOTES_ITS_CALL)
    user.write("model/config.json", "{}")
    user.write("run.sh", page()[0])
    odd = ("""+a.b=['x y',"it's",1e-6]""", "+a.c={d:1}", "+a.e='${a.b} $HOME'")
    given = {"MODEL": str(user.dir / "model")}
    user.rlslurm("import", "run.sh", *odd, "--site", "bed", "-o", "jobs/run.toml", env=given)
    job = user.submit("run", "--no-check")
    user.write("verl/trainer/main_ppo.py", "raise SystemExit('an edit of the checkout has reached the run')")
    user.finish(job)
    assert user.status(job)["checkpoints"] == [2, 4]
    words, variable = json.loads((user.dir / "call.json").read_text())
    (call,), _ = oracle.run(user.dir, "run.sh", odd, oracle.VARIABLES | given)
    changed, _ = oracle.differences(call, oracle.Call(["python3", "-m", "verl.trainer.main_ppo", *words], {}))
    assert (changed, variable) == ([], call.env["VLLM_USE_V1"])


@pytest.mark.long
def test_real_verl_trains_from_an_imported_sbatch_file(user):
    real_verl.set_up(user)
    user.write("reward.py", "def compute_score(solution_str, **kwargs):\n    return sum(map(ord, solution_str)) % 7\n")
    user.write("run.sh", page()[0].replace("--nodes=2 --gpus-per-node=8", "-N1").replace("per_node=8", "per_node=1"))
    user.run(sys.executable, "-c", ROWS)
    small = """
        trainer.total_training_steps=2 trainer.val_before_train=False trainer.logger=["console","file"]
        data.train_batch_size=2 data.max_response_length=8 reward.custom_reward_function.path=reward.py
        actor_rollout_ref.rollout.n=2 actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=2
        actor_rollout_ref.actor.ppo_mini_batch_size=2 actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2
    """
    user.rlslurm("import", "run.sh", *small.split(), "--site", "bed", "-o", "jobs/run.toml", env={"MODEL": "./tiny"})
    job = user.submit("run")
    user.finish(job, timeout=900)
    assert real_verl.trained(job) == [1, 2] and user.status(job)["checkpoints"] == [2]
