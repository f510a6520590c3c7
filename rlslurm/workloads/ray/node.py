"""Any command, run on the head with RAY_ADDRESS set."""

from rlslurm.runner import trainer


class Trainer(trainer.Trainer):
    def activate(self) -> None:
        super().activate()
        self.export_inputs()
