"""Point verl at its last whole checkpoint, and print that step: checkpoints.py RUN_DIR OVERRIDE…."""

import re
import shutil
import sys
import zipfile
from pathlib import Path

TRACKER = "latest_checkpointed_iteration.txt"


def has_all_files(folder: Path) -> bool:
    """verl writes data.pt after the shards. FSDP's shards say in their names how many there must be."""
    shards = [
        shard.name.partition("_rank_")[0] + shard.parent.name for shard in folder.glob("*/*_world_size_*_rank_*.pt")
    ]
    complete = all(re.search(rf"_world_size_{shards.count(kind)}\D", kind) for kind in set(shards))
    if not shards and (folder / "actor/fsdp_config.json").exists():
        return False
    return complete and any(folder.glob("actor/*")) and (folder / "data.pt").is_file()


def tracked(run: Path) -> int | None:
    try:
        return int((run / TRACKER).read_text())
    except FileNotFoundError:
        return 0
    except (OSError, ValueError):  # A kill can leave it empty.
        return None


def saved_steps(run: Path) -> list[int]:
    """verl writes its tracker last, so a later folder may be half written."""
    latest, names = tracked(run), (folder.name.rpartition("_")[2] for folder in run.glob("global_step_*"))
    steps = sorted(int(name) for name in names if name.isdecimal() and (latest is None or int(name) <= latest))
    return [step for step in steps if has_all_files(run / f"global_step_{step}")]


def main(run: Path, overrides: list[str]) -> None:
    steps, latest = saved_steps(run), tracked(run)
    # torch's files are zip archives, whose index is written last.
    while steps and not all(map(zipfile.is_zipfile, run.glob(f"global_step_{steps[-1]}/**/*.pt"))):
        steps.pop()
    step = max(steps, default=0)
    if step != latest:
        goal = f"global_step_{step}" if step else "the start"
        print(f"checkpoint global_step_{latest or '?'} is not whole; going back to {goal}", file=sys.stderr)
        (run / TRACKER).write_text(str(step)) if step else (run / TRACKER).unlink()
    # verl's retention forgets earlier attempts, so their checkpoints would pile up.
    for role in ("actor", "critic"):
        keep = [
            word.partition("=")[2]
            for word in overrides
            if word.lstrip("+").startswith(f"trainer.max_{role}_ckpt_to_keep=")
        ]
        for old in steps[: -int(keep[-1])] if keep and keep[-1].isdecimal() else []:
            shutil.rmtree(run / f"global_step_{old}" / role, ignore_errors=True)
    print(step)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
