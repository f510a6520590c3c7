"""Ray runs this in each new worker of a job that has only some of a node's AMD GPUs."""

import os


def drop_list() -> None:
    """Such an actor sets CUDA_VISIBLE_DEVICES. The job's list, which Ray has read by now, would beat that."""
    if os.environ.get("RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES"):
        os.environ.pop("HIP_VISIBLE_DEVICES", None)
