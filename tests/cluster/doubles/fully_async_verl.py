"""A trainer that counts, prints, saves and resumes as verl's fully_async_policy does in 0.8 and 0.9.

It has 12 rows, and a weight version takes 4 samples. `+hold=N` waits after that version.
`+crash=N` fails the rollouter there, which verl swallows.
"""

import sys
import time
import zipfile
from pathlib import Path

given = {key.lstrip("+"): value.strip("'") for key, _, value in (word.partition("=") for word in sys.argv[1:])}
run, epochs = Path(given["trainer.default_local_dir"]), int(given["trainer.total_epochs"])
tracker = run / "latest_checkpointed_iteration.txt"
ROWS, PER_VERSION, IN_FLIGHT = 12, 4, 2


def say(actor, text):
    print(f"\x1b[36m(FullyAsync{actor} pid=7)\x1b[0m {text}")


def save():
    (folder := run / f"global_step_{version}" / "actor").mkdir(parents=True, exist_ok=True)
    zipfile.ZipFile(folder / "model_world_size_1_rank_0.pt", "w").close()
    zipfile.ZipFile(folder.parent / "data.pt", "w").close()
    tracker.write_text(str(version))


samples = min(int(given.get("rollout.total_rollout_steps", 100)), ROWS * epochs)
say("Rollouter", f"Total training steps: {given.get('trainer.total_training_steps', ROWS * epochs)}")
say("Rollouter", f"[FullyAsyncRollouter] Total rollout steps: {samples}")
say(
    "Rollouter",
    "[FullyAsyncRollouter] required_samples : 2 max_required_samples: 4 max_queue_size: 4 "
    f"total_train_steps: {samples // PER_VERSION} total_rollout_steps: {samples} max_concurrent_samples: 4 ",
)
version = int(tracker.read_text()) if tracker.exists() else 0
# The saved data loader is ahead of the trainer, and a restart counts its epochs from 0 again.
rows_left = ROWS * epochs - ((version * PER_VERSION + IN_FLIGHT) % ROWS if version else 0)
say("Trainer", f"step:{version} - fully_async/rollouter/idle_ratio:0.0")
for _ in range(min(samples - version * PER_VERSION, rows_left) // PER_VERSION):
    version += 1
    say("Trainer", f"step:{version} - fully_async/rollouter/idle_ratio:0.1")
    save()
    say("Trainer", f"step:{version} - training/global_step:{2 * version} - critic/score/mean:{version / 10}")
    if given.get("hold") == str(version):
        print("holding")
        time.sleep(600)
    if given.get("crash") == str(version):
        say("Rollouter", "[FullyAsyncRollouter] Streaming process exception: the reward function failed")
        break
else:
    say("Rollouter", "[FullyAsyncRollouter] Streaming process completed")
say("Trainer", "[FullyAsyncTrainer] Training stopped by queue termination signal")
