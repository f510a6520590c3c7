"""A trainer that starts in no time and prints, saves, resumes and meets a deadline as verl does.

`+quick.style=v1` loads the checkpoint callback, as verl 0.9.1 does; `legacy` reads the deadline variable; `neither`
is 0.9.0's V1. `+quick.script=FILE` is Python that runs before each step and in the middle of each save.
"""

import importlib
import os
import shutil
import sys
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

given = {key.lstrip("+"): value.strip("'") for key, _, value in (word.partition("=") for word in sys.argv[1:])}
run = Path(given["trainer.default_local_dir"])
tracker, style = run / "latest_checkpointed_iteration.txt", given.get("quick.style", "v1")
settings = SimpleNamespace(save_freq=int(given["trainer.save_freq"]))
trainer = SimpleNamespace(total_training_steps=int(given["trainer.total_training_steps"]))
attempt = (run / "events.jsonl").read_text().count('"event":"start"')


def meddle(moment):
    if "quick.script" in given:
        exec(Path(given["quick.script"]).read_text(), globals() | {"moment": moment})


def save():
    (folder := run / f"global_step_{step}" / "actor").mkdir(parents=True, exist_ok=True)
    for rank in range(2):
        with zipfile.ZipFile(folder / f"model_world_size_2_rank_{rank}.pt", "w") as shard:
            shard.writestr("weights", str(step))
        meddle("saving")
    zipfile.ZipFile(folder.parent / "data.pt", "w").close()
    # verl remembers only what this process has saved.
    saved.append(folder)
    while 0 < int(given.get("trainer.max_actor_ckpt_to_keep", 0)) < len(saved):
        shutil.rmtree(saved.pop(0), ignore_errors=True)
    tracker.write_text(str(step))


def is_near_the_deadline(longest, margin):
    """verl's rule. `longest` is 0 in an attempt's first step, which only one of the two variables can then save."""
    if end := os.environ.get("MLP_CURRENT_CAPACITY_BLOCK_EXPIRATION_TIMESTAMP"):
        return longest > 0 and 0 < float(end) - time.time() <= 60 + longest + margin
    end = os.environ.get("SAGEMAKER_CURRENT_CAPACITY_BLOCK_EXPIRATION_TIMESTAMP")
    return bool(end) and int(end) - time.time() < 60 + longest + margin


callback, longest = None, 0
if style == "v1" and "trainer.checkpoint_callback_class" in given:
    module, _, name = given["trainer.checkpoint_callback_class"].rpartition(".")
    callback = getattr(importlib.import_module(module), name)(config=SimpleNamespace(trainer=settings))
step, mode, saved = 0, given.get("trainer.resume_mode", "auto"), []
if mode == "resume_path" or (mode == "auto" and tracker.exists()):
    start = Path(given["trainer.resume_from_path"]) if mode != "auto" else run / f"global_step_{tracker.read_text()}"
    step = int(str(start).split("global_step_")[-1])
    for rank in range(2):
        shard = zipfile.ZipFile(start / f"actor/model_world_size_2_rank_{rank}.pt")
        assert shard.read("weights") == str(step).encode()
print(f"Total training steps: {trainer.total_training_steps}")
while step < trainer.total_training_steps:
    step += 1
    meddle("step")
    time.sleep(seconds := float(given.get("quick.seconds", 0.1)))
    forced = style == "legacy" and is_near_the_deadline(longest, float(given.get("trainer.esi_redundant_time", 0)))
    longest = max(longest, seconds)
    if settings.save_freq > 0 and (forced or step == trainer.total_training_steps or step % settings.save_freq == 0):
        if forced:
            print("Force saving checkpoint: ESI instance expiration approaching.")
        save()
        if callback:
            callback.on_save(trainer=trainer, global_step=step, checkpoint_dir="", async_save=False)
    norm = given.get("quick.grad_norm", 0.5)
    reward = step / 10 + attempt * float(given.get("quick.reward_per_attempt", 0))
    print(f"step:{step} - critic/score/mean:{reward} - actor/grad_norm:{norm} - timing_s/step:{seconds}")
