"""For verl's V1 trainer, from 0.9.1: once the supervisor asks, save after the running step and leave."""

import os
import threading
import time
from typing import Any


class SaveThenLeave:
    def __init__(self, config: Any) -> None:
        self.asked = False
        threading.Thread(target=self.await_request, args=[config.trainer], daemon=True).start()

    def await_request(self, settings: Any) -> None:
        while not os.path.exists(os.environ["RLSLURM_STOP_FILE"]):
            time.sleep(0.2)
        if settings.save_freq > 0:  # Otherwise the user wants no checkpoints.
            self.asked, settings.save_freq = True, 1

    def on_save(self, trainer: Any, global_step: int, async_save: bool = False, **_: Any) -> None:
        if self.asked and not async_save:
            # These are the older trainers' words, which the supervisor knows.
            print("Force saving checkpoint: the time limit is near.")
            trainer.total_training_steps = global_step
