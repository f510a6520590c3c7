"""What must be true of a run after each thing that its user does. It knows nothing of how rlslurm does it."""

from dataclasses import dataclass, field

TOTAL, SAVE_EVERY, KEEP = 12, 2, 2
BY_HAND = 0
"""In place of an attempt: the checkpoint was in the folder before the run was."""


@dataclass
class Run:
    checkpoints: dict[int, int] = field(default_factory=dict)
    """For each step that has a whole checkpoint, the attempt that saved it."""
    steps: dict[int, tuple[int, int]] = field(default_factory=dict)
    """For each step of the line of history, the attempt that trained it and the version of its data."""
    abandoned: list[tuple[int, int]] = field(default_factory=list)
    forks: set[int] = field(default_factory=set)
    saved_by_this_attempt: list[int] = field(default_factory=list)
    named_by_job: int | None = None
    """The step that the latest job was told to go back to."""
    state: str = ""
    attempt: int = 0
    step: int = 0
    data: int = 0
    has_trained: bool = False

    @property
    def own(self):
        return sorted(step for step, attempt in self.checkpoints.items() if attempt != BY_HAND)

    def start(self, data_now, back_to=None, new_data=False):
        """An attempt begins: from the last checkpoint, unless it is told to go back."""
        if new_data or not (self.has_trained or self.state == "RUNNING"):
            self.data = data_now
        self.attempt, self.state, self.saved_by_this_attempt = self.attempt + 1, "RUNNING", []
        if back_to is None:
            self.step = max(self.checkpoints, default=0)
            for old in set(self.own[:-KEEP]) - self.forks:
                del self.checkpoints[old]
        else:
            self.step = back_to
            self.forks |= {back_to} if any(step > back_to for step in (*self.checkpoints, *self.steps)) else set()
            self.abandoned += [(step, self.checkpoints.pop(step)) for step in self.own if step > back_to]
        self.steps = {step: origin for step, origin in self.steps.items() if step <= self.step}

    def train(self):
        self.step, self.has_trained = self.step + 1, True
        self.steps[self.step] = self.attempt, self.data
        if self.step % SAVE_EVERY == 0:
            self.checkpoints[self.step] = self.attempt
            self.saved_by_this_attempt.append(self.step)
            if len(self.saved_by_this_attempt) > KEEP:
                self.checkpoints.pop(self.saved_by_this_attempt.pop(0), None)
        if self.step == TOTAL:
            self.state = "COMPLETED"

    def thin(self):
        for step in set(self.own[:-1]) - {self.named_by_job if self.state == "RUNNING" else None}:
            del self.checkpoints[step]

    def rewards(self):
        return {step: step / 10 + attempt for step, (attempt, _) in self.steps.items()}
