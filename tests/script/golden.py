"""The golden scripts, one for each built-in site and each job that it offers. Run this module to write them again.

Shell files and programs go into a script verbatim, so a golden file names them in place of repeating them.
"""

from rlslurm import assets
from rlslurm.config import layers
from rlslurm.config.settings import Request
from rlslurm.script import header
from rlslurm.script.plan import make_plan
from rlslurm.script.render import render
from tests.support import ROOT

FOLDER = ROOT / "tests" / "golden"
EXAMPLE = ROOT / "examples" / "grpo-qwen3-8b.sunk.sbatch"
PAIRS = [
    (site.stem, job.stem) for site in sorted(assets.SITES.glob("*.toml")) for job in sorted(assets.JOBS.glob("*.toml"))
]
OFFERED = [(site, job) for site, job in PAIRS if site in layers.read(assets.JOBS / f"{job}.toml")["sites"]]


def abridged(site, job):
    plan = make_plan(Request(site, job))
    text = header.unsealed(render(plan))
    for part in plan.parts:
        assert text.count(f"\n{part.text}\n") == 1
        text = text.replace(f"\n{part.text}\n", f"<{part.name}.sh>\n")
    for path, program in plan.programs.items():
        text = text.replace(f"\n{program}\nPYTHON\n", f" <{path}>\n")
    return text


if __name__ == "__main__":
    for old in FOLDER.glob("*.txt"):
        old.unlink()
    for site, job in OFFERED:
        (FOLDER / f"{job}.{site}.txt").write_text(abridged(site, job))
    EXAMPLE.write_text(render(make_plan(Request("sunk", "grpo-qwen3-8b"))))
