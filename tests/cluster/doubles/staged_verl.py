"""quick_verl with weights: a number, which is the model's plus `+rate` for each step.

Its checkpoints hold a Hugging Face model, which `merge` copies. Under val_only, that number is each set's score.
Before a step it waits while the file `hold-RUN-STEP` exists, and fails if `fail-RUN` does.
"""

import runpy
import sys
import time
from pathlib import Path

given = {key.lstrip("+"): value.strip("'") for key, _, value in (word.partition("=") for word in sys.argv[1:])}
model = Path(given["actor_rollout_ref.model.path"])

if "moment" in globals():  # quick_verl runs this file again, before each step and in each save.
    run, step, moment = (globals()[name] for name in ("run", "step", "moment"))
    if moment == "saving":
        (folder := run / f"global_step_{step}/actor/huggingface").mkdir(exist_ok=True)
        (folder / "config.json").write_text((model / "config.json").read_text())
        weights = int((model / "model.safetensors").read_text()) + step * int(given["rate"])
        (folder / "model.safetensors").write_text(str(weights))
    while moment == "step" and Path(f"hold-{run.name[4:]}-{step}").exists():
        print(f"holding before step {step}")
        time.sleep(0.5)
    if Path(f"fail-{run.name[4:]}").exists():
        sys.exit("told to fail")
elif given.get("trainer.val_only", "").lower() == "true":
    import pyarrow.parquet

    if given["trainer.resume_mode"] != "disable":
        model = Path(given["trainer.resume_from_path"], "actor/huggingface")
    names = set(pyarrow.parquet.read_table(given["data.val_files"])["data_source"].to_pylist())
    score = (model / "model.safetensors").read_text()
    print("step:0 - " + " - ".join(f"val-core/{name}/acc/mean@1:{score}" for name in sorted(names)))
else:
    print("training on", given["data.train_files"])
    sys.argv += [f"quick.script={__file__}", "quick.seconds=0"]
    runpy.run_path(str(Path(__file__).with_name("quick_verl.py")))
