"""A job's own lines of shell, on real Slurm."""

import re
from pathlib import Path

from tests.support import ROOT

SHOWS = """
    import os, subprocess, sys
    import shaped_reward  # It is on PYTHONPATH, in the Slurm step's own directory.
    for name in "STARTED_ON", "GONE", "ODD":
        print(name, ascii(os.environ.get(name)))
    print("the key has", len(os.environ["KEY"]), "letters; /mine:", "/mine" in sys.path)
"""


def test_the_lines_run_once_and_what_they_export_reaches_every_node_and_no_file(user):
    page = (ROOT / "docs/how-to/job.md").read_text()
    more = r"""
      'echo once >>count; unset GONE; export PYTHONPATH=/mine:$PYTHONPATH KEY=$(cat key)',
      '''export ODD=$'it\'s\n"$x"' # a comment''',
      'exit 0',
    ]"""
    lines = re.search(r"```toml\n(before_training.*?)\]\n```", page, re.DOTALL)[1] + more
    user.without_ray().program(SHOWS, nodes=2, toml=f'model = "model"\nenv.GONE = "x"\n{lines}')
    user.write("model/config.json", "{}")
    user.write("key", "a-private-word")
    user.write("bin/ray", '#!/bin/bash\necho "$STARTED_ON" >>seen; exec "$PYTHONPATH_RAY" "$@"\n', 0o755)
    job = user.submit("job", env={"PYTHONPATH_RAY": user.env["PYTHONPATH"] / "ray"})
    log = user.finish(job)
    head = user.events(job)[0]["nodes"][0]
    assert f"STARTED_ON '{head}'\nGONE None\nODD " + ascii('it\'s\n"$x"') in log
    assert "the key has 14 letters; /mine: True" in log
    assert (user.dir / "count").read_text() == "once\n" and (user.dir / "seen").read_text().split() == [head] * 2
    assert Path(job["run_dir"], "model-size.txt").read_text().startswith("2 ")
    assert not user.run("grep", "-rl", "a-private-word", job["run_dir"], job["log"], status=1).stdout


def test_a_bad_line_is_refused_and_a_failing_one_fails_the_job(user):
    user.without_ray().program("print('trained')")
    said = user.rlslurm("submit", "--site=bed", "job", "--set", "before_training=['if true']", status=2).stderr
    assert "bash cannot read before_training" in said and "syntax error" in said
    job = user.submit("job", "--set", "before_training=['bash -c \"exit 3\" | cat', 'echo went on']")
    log = user.finish(job, "FAILED", 3)
    assert "failed at: " in log and "went on" not in log and "trained" not in log
    assert user.status(job)["phase"] == "before_training"
