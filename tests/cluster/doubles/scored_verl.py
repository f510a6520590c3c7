"""A trainer whose weights are a number, `rate` × step, and which validates as verl does under val_only.

Its score is that number plus `bonus.POINTS`, from the job's own code. It also reports how many rows it validated on.
"""

import sys
import time
import zipfile
from pathlib import Path

import bonus
import pyarrow.parquet

pairs = (word.partition("=") for word in sys.argv[1:])
given = {key.lstrip("+"): value.strip("'").replace("\\'", "'") for key, _, value in pairs}
SHARD = "actor/model_world_size_1_rank_0.pt"


def validate(step, weights):
    rows = pyarrow.parquet.read_metadata(given["data.val_files"]).num_rows if given["data.val_files"] != "none" else 0
    print(f"step:{step} - val-core/sums/acc/mean@1:{weights + bonus.POINTS} - val-aux/rows:{rows}")


while Path("hold").exists():
    time.sleep(0.1)
if given.get("trainer.val_only", "").lower() != "true":
    run = Path(given["trainer.default_local_dir"])
    for step in 1, 2:
        (folder := run / f"global_step_{step}").joinpath("actor").mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(folder / SHARD, "w") as shard:
            shard.writestr("weights", str(weights := float(given["rate"]) * step))
        zipfile.ZipFile(folder / "data.pt", "w").close()
        (run / "latest_checkpointed_iteration.txt").write_text(str(step))
        validate(step, weights)
elif given["trainer.resume_mode"] == "disable":
    validate(0, 0)
else:
    folder = Path(given["trainer.resume_from_path"])
    validate(folder.name.rpartition("_")[2], float(zipfile.ZipFile(folder / SHARD).read("weights")))
