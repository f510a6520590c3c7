"""sbatch can time out after Slurm has taken the job."""

import json

from tests.runs.test_launch import SUBMIT
from tests.support import cli, write

SBATCH = """
#!/bin/bash
for word; do [[ $word != --comment=* ]] || comment=${{word#*=}}; done
printf '%s\\x1fPENDING\\x1fNone\\x1f1:00\\x1fN/A\\x1f%s\\x1f%s\\n' 40 "${{comment%#*}}#other" "$PWD" \\
  {own} >{bin}/squeue.txt
echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2
exit 1
"""


def test_the_job_is_found_by_its_token_and_becomes_the_run(scene):
    write(scene.bin / "sbatch", SBATCH.format(bin=scene.bin, own='41 "$comment" "$PWD"'), 0o755)
    assert json.loads(cli(*SUBMIT).stdout)["job_id"] == "41"
    states = [(run["job_id"], bool(run["run_dir"]), run["job"]) for run in json.loads(cli("status", "--json").stdout)]
    assert states == [("41", True, "grpo-qwen3-8b"), ("40", False, "grpo-qwen3-8b")]


def test_another_job_of_the_same_kind_is_not_taken_for_it(scene):
    write(scene.bin / "sbatch", SBATCH.format(bin=scene.bin, own=""), 0o755)
    assert "may be queued all the same" in cli(*SUBMIT, status=2).stderr


def test_a_sites_own_comment_is_left_alone(scene):
    scene.answer("sbatch", "41")
    cli(*SUBMIT, "--set", 'slurm.options=["--comment=billing"]')
    assert "--comment" not in scene.calls()[-1]
