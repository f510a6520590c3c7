"""Run directories written by hand, and Slurm commands that give set answers and count their calls."""

import json
import os
from pathlib import Path

import pytest

from tests.support import write


class Scene:
    def __init__(self, project):
        self.project, self.bin = project, project.parent / "bin"
        self.answer("squeue", "")
        self.answer("sacct", "")

    def answer(self, command, text, status=0):
        write(self.bin / f"{command}.txt", text)
        script = f'echo {command} "$@" >>{self.bin}/calls; env >{self.bin}/{command}.env; cat {self.bin}/{command}.txt'
        write(self.bin / command, f"#!/bin/sh\n{script}; exit {status}\n", 0o755)

    def queue(self, *jobs):
        """Each job is its id, state, reason and time left."""
        self.answer(
            "squeue", "".join("\x1f".join([*job, "N/A", "rlslurm:s/j", str(self.project)]) + "\n" for job in jobs)
        )

    def calls(self):
        return (self.bin / "calls").read_text().splitlines()

    def run(self, job_id, *events, name=None, steps="", workload="verl"):
        path = Path("checkpoints", f"run_{name or job_id}")
        write(
            path / "run.json",
            json.dumps({"format": 1, "workload": workload, "job": "j", "site": "s", "job_id": job_id}),
        )
        write(path / "job.sbatch", "#!/bin/bash\n")
        start = {
            "event": "start",
            "phase": "start",
            "dir": str(self.project),
            "log": str(self.project / f"{job_id}.out"),
        }
        common = {"time": int(job_id), "attempt": 1, "job_id": job_id}
        write(path / "events.jsonl", "".join(json.dumps(common | event) + "\n" for event in (start, *events)))
        write(path / "metrics/attempt-1.log", steps)
        return path


@pytest.fixture
def scene(project, monkeypatch):
    scene = Scene(project)
    monkeypatch.setenv("PATH", f"{scene.bin}:{os.environ['PATH']}")
    return scene
