"""For verl's fully asynchronous trainer: once the supervisor asks, bring the time limit forward, so that it saves.

That trainer never times its steps, so by itself it would save only if an update happened to end in the last minutes.
"""

import os
import threading
import time


def await_request() -> None:
    while not os.path.exists(os.environ["RLSLURM_STOP_FILE"]):
        time.sleep(1)
    os.environ["SAGEMAKER_CURRENT_CAPACITY_BLOCK_EXPIRATION_TIMESTAMP"] = str(int(time.time()))


threading.Thread(target=await_request, daemon=True).start()
