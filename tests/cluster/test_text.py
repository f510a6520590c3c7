"""Arbitrary text through `submit`, real sbatch, srun and bash: the trainer gets its bytes, or the user a refusal."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from rlslurm.script.render import MAX_SETTINGS_BYTES, MAX_VALUE_BYTES
from tests.cluster.user import User
from tests.script.test_quoting import TEXT

REPORTS = """
    import json, os, sys
    seen = [os.getcwd(), os.environ["RUN_DIR"], os.environ.get("ODD", ""), sys.argv[1:]]
    json.dump(seen, open(os.environ["RUN_DIR"] + "/seen.json", "w"))
"""
# Each is often one that is accepted, so that a refusal of one does not hide the others.
FOLDERS = TEXT.map(lambda text: "".join(filter(str.isprintable, text)).replace("\\", "")) | TEXT
NAMES = st.from_regex(r"\w[\w.+@ '-]{0,12}", fullmatch=True) | st.none() | TEXT


@pytest.mark.parametrize("count", [8, pytest.param(100, marks=pytest.mark.long)])
def test_the_trainer_gets_the_same_bytes(cluster, user, count):
    ran = []

    @settings(max_examples=count, phases=[Phase.explicit, Phase.generate], suppress_health_check=list(HealthCheck))
    @given(FOLDERS, NAMES, TEXT, TEXT, TEXT)
    @example("%j $(x) \"é' #", "it's +1", "a\n#SBATCH -N9\r", "`x` \\", "$HOME\n")
    @example("\x8c\u2028", None, "", "", "")  # Control characters to a UTF-8 locale, but syntax to nothing.
    def trial(folder, name, variable, word, override):
        user = User(cluster, directory=f"p{folder.replace('/', '')}").without_ray()
        user.env["PATH"] = user.env["PATH"].removeprefix(f"{user.dir}/bin:")
        user.write("job.py", REPORTS)
        text = (json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") for text in (word, variable))
        user.write("jobs/job.toml", "").write_text(
            'workload = "ray"\ncommand = ["python3", "job.py", {}]\nenv.ODD = {}'.format(*text)
        )
        words = [f"--name={name}"] * (name is not None) + [f"note={override}"]
        done = user.rlslurm("submit", "--json", "--no-check", "--site", "bed", "job", *words, status=None)
        if done.returncode:
            assert (done.returncode, done.stderr[:7]) == (2, "error: ") and not (user.dir / "logs").exists(), done
            return
        user.finish(job := json.loads(done.stdout))
        run = user.dir / "checkpoints" / f"run_{name or job['job_id']}"
        seen = json.loads(Path(run, "seen.json").read_text())
        assert seen == [os.fspath(user.dir), os.fspath(run), variable, [word, f"note={override}"]]
        ran.append(job)

    trial()
    assert len(ran) > count // 4


def test_a_script_as_long_as_the_limit_allows_reaches_the_trainer(user):
    user.without_ray().program("import os\nprint('length', sum(len(os.environ[f'LONG{n}']) for n in range(4)))")
    each = min(MAX_VALUE_BYTES, MAX_SETTINGS_BYTES // 4) - 200
    values = (f"--set=env.LONG{number}={'x' * each}" for number in range(4))
    assert f"length {4 * each}" in user.finish(user.submit("job", *values))
