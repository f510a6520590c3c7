"""A project whose jobs run the stand-in for verl that has weights."""

import json
from pathlib import Path

JOB = f"""
    command = ["python3", "{Path(__file__).parent / "doubles/staged_verl.py"}"]
    model = "base"
    data = {{ source = "sums.csv", prompt = "q", answer = "a", held_out = 0.5 }}
    [overrides]
    "+rate" = 1
    trainer = {{ total_training_steps = 2, save_freq = 1 }}
"""


def set_up(user):
    user.write("jobs/staged.toml", JOB)
    user.write("base/config.json", "{}")
    user.write("base/model.safetensors", "1000")
    user.write("sums.csv", "q,a\n" + "".join(f"{n}+1,{n + 1}\n" for n in range(20)))
    return user.without_ray()


def submit(user, name, *words):
    return user.submit("staged", "--no-check", "--name", name, *words)


def answer(user, *args, **options):
    return json.loads(user.rlslurm(*args, "--json", **options).stdout)


def weights(job, step):
    return int(Path(job["run_dir"], f"global_step_{step}/actor/huggingface/model.safetensors").read_text())
