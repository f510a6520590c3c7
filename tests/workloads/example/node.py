"""The part that runs in the image. It is copied into every script, so it may import only rlslurm.runner."""

from collections.abc import Sequence
from pathlib import Path

from rlslurm.runner import trainer

# The trainer prints "iteration 3 of 10 | return=0.3 | secs=1.5".
STEP_LINE = r"\biteration (?P<step>\d{1,12}) of (?P<total_steps>\d{1,12}) \| "
FOLDERS = "saves/iter-*"


def whole_steps(run_dir: Path) -> list[int]:
    """The trainer writes the file `done` last."""
    return sorted(int(file.parent.name.removeprefix("iter-")) for file in run_dir.glob(f"{FOLDERS}/done"))


class Trainer(trainer.Trainer):
    # A line that matches is kept in the run's metrics/, and resets the watchdog.
    progress = STEP_LINE

    def saved_step(self) -> int:
        """A job is requeued again only if this has grown."""
        return max(whole_steps(self.job.run_dir), default=0)

    def command(self, typed: Sequence[str] = ()) -> trainer.Command:
        """Add what only the running job knows. Each attempt goes on from the last whole checkpoint."""
        step = self.saved_step()
        return trainer.Command([*super().command(typed).words, f"--out={self.job.run_dir}", f"--after={step}"], step)
