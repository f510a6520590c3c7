"""A site and a job for real verl on the test cluster's CPUs, with a tiny model."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT, SHARED

GSM8K = SHARED / "data" / "gsm8k"


def set_up(user):
    subprocess.run([sys.executable, "-m", "tests.tiny_model", user.dir / "tiny"], cwd=ROOT, check=True)
    user.write(
        "site_configs/bed.toml",
        """
        extends = "local"
        scheduler = "slurm"
        node = { cpus = 8, memory = "16G" }
        ray.object_store_memory = "300M"
        env.OMP_NUM_THREADS = 1
        env.RAY_worker_niceness = 0 # Or the other tests starve them.
        """,
    )
    user.write(
        "jobs/tiny.toml",
        f"""
        extends = "grpo-smollm2-135m"
        model = "tiny"
        data.source = "{GSM8K if SHARED.is_dir() else "generated"}"
        [overrides]
        data.max_prompt_length = 512
        data.train_batch_size = 4
        actor_rollout_ref.actor.ppo_mini_batch_size = 4
        actor_rollout_ref.actor.optim.lr = 1e-3
        """,
    )


def trained(job):
    """Each step in the order in which it was trained, by verl's own record."""
    files = sorted(Path(job["run_dir"]).glob("metrics/*.jsonl"), key=lambda file: int(file.stem.partition("-")[2]))
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return [row["step"] for row in rows if "actor/grad_norm" in row["data"]]
