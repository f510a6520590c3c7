"""Real verl GRPO on two Slurm nodes, as a user who is not root."""

import json
from pathlib import Path

from tests.cluster import real_verl

COMPARE = """
import sys, torch, transformers
start, merged = (transformers.AutoModelForCausalLM.from_pretrained(path).state_dict() for path in sys.argv[1:3])
shards = [torch.load(f"{sys.argv[3]}/model_world_size_2_rank_{rank}.pt", weights_only=False) for rank in (0, 1)]
name = "model.layers.0.mlp.up_proj.weight"
saved = torch.cat([shard[name]._local_tensor for shard in shards])
assert torch.equal(merged[name].bfloat16(), saved.bfloat16()), "these are not the checkpoint's weights"
assert not torch.equal(merged[name].bfloat16(), start[name].bfloat16()), "the weights were not trained"
transformers.AutoTokenizer.from_pretrained(sys.argv[2])
"""


def test_grpo_trains_on_two_nodes_resumes_after_cancel_and_merges(user):
    real_verl.set_up(user)
    long = ("trainer.total_training_steps=500", "trainer.save_freq=2", "trainer.test_freq=-1")
    job = user.submit("tiny", "--nodes", "2", "--name", "gsm8k", "--set", "wandb=true", *long)
    user.wait_for(job, "step:2 - ", timeout=600)
    user.rlslurm("cancel", "gsm8k")
    user.finish(job, "CANCELLED", None)
    saved = user.status(job)["checkpoints"][-1]
    before = real_verl.trained(job)

    last = saved + 2
    more = (f"trainer.total_training_steps={last}", "trainer.test_freq=2")
    resumed = json.loads(user.rlslurm("resume", "gsm8k", "--json", *more).stdout)
    assert resumed["run_dir"] == job["run_dir"] and resumed["job_id"] != job["job_id"]
    user.finish(resumed, timeout=600)
    assert real_verl.trained(job) == [*before, saved + 1, last]

    status = user.status(job)
    assert [status[key] for key in ("state", "step", "total_steps", "attempt")] == ["COMPLETED", last, last, 2]
    assert status["reward"] == status["steps"][-1]["critic/score/mean"] > 0
    assert all(row["actor/grad_norm"] > 0 for row in status["steps"])
    assert "val-core/openai/gsm8k/acc/mean@1" in status["steps"][-1]
    actor = Path(job["run_dir"], f"global_step_{last}", "actor")
    shards = {f"{kind}_world_size_2_rank_{rank}.pt" for kind in ("model", "optim", "extra_state") for rank in (0, 1)}
    assert {file.name for file in actor.glob("*.pt")} == shards
    offline = list(Path(job["run_dir"]).glob("wandb/offline-run-*"))
    assert len(offline) == 2 and len({folder.name.rpartition("-")[2] for folder in offline}) == 1
    assert "has done all of its" in user.rlslurm("resume", "gsm8k", status=2).stderr
    print(user.rlslurm("status").stdout, user.rlslurm("status", "gsm8k").stdout, sep="\n")
    print(
        user.run(
            "sacct", "-j", ",".join(filter(None, (job["prepare_job_id"], job["job_id"], resumed["job_id"])))
        ).stdout
    )

    merge = json.loads(user.rlslurm("merge", "gsm8k", "--json", "--follow").stdout)
    assert merge["model"] == f"{job['run_dir']}/merged/global_step_{last}"
    user.run("python3", "-c", COMPARE, "tiny", merge["model"], actor)
    user.assert_nothing_left()
