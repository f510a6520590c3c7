"""Import every example and recipe of a checkout of verl, and compare each job with what real bash gives the trainer.

python -m scripts.measure_import CHECKOUT [--site SITE] [--jobs FOLDER]
"""

import argparse
import os
import re
import tempfile
from collections import Counter
from pathlib import Path

from rlslurm.config.settings import load_site
from rlslurm.errors import InputError
from rlslurm.importer.following import Invocation
from rlslurm.workloads.verl.importing.job import imported
from tests.importer import oracle

# A job has these even if its script does not. The seed keeps sampled rows the same in each attempt.
ALWAYS_ADDED = {"trainer.nnodes", "trainer.n_gpus_per_node", "trainer.logger", "data.seed"}
SAME, NO_TRAINER = "round trip", "starts no trainer under bash"


def scripts(checkout: Path) -> list[Path]:
    folders = (checkout / name for name in ("examples", "recipe", "verl/experimental"))
    files = (file for folder in folders for file in folder.rglob("*") if file.suffix in (".sh", ".slurm", ".sbatch"))
    return sorted(file.relative_to(checkout) for file in files)


def with_inputs(checkout: Path, file: Path, accelerator: str) -> tuple[Invocation, list[oracle.Call]]:
    """Run a script in the sandbox, and again with each variable or argument that it turns out to need."""
    script = Invocation(file, (), oracle.VARIABLES, checkout, oracle.TIME)
    while True:
        calls, printed = oracle.run(checkout, file, script.arguments, script.variables, accelerator, seconds=5)
        wanted = re.search(r"line \d+: ([A-Za-z_]\w*): (?!command|No such)[^\n]*\n\Z", printed)
        found = oracle.trainers(calls)
        if empty := [re.escape(word) for call in found[:1] for word in call.words if word.endswith("=")]:
            wanted = re.search(rf'(?:{"|".join(empty)})"?\$\{{?([A-Z_]+)', (checkout / file).read_text())
        if found and not (empty and wanted and wanted[1] not in script.variables):
            return script, found
        if wanted and wanted[1] not in script.variables:
            value = "/home/user/given" if re.search("(?i)path|dir|root|file|home", wanted[1]) else "1"
            script = script._replace(variables={**script.variables, wanted[1]: value})
        elif not script.arguments and re.search(r"(?i)usage|\$\d: unbound", printed):
            script = script._replace(arguments=("8", "/home/user/given"))
        else:
            return script, []


def measure(checkout: Path, file: Path, site: str, job: Path) -> tuple[str, list[str]]:
    script, calls = with_inputs(checkout, file, load_site(site, checkout).node.accelerator)
    if not calls:
        return NO_TRAINER, []
    try:
        job.write_text(imported(script, site).text())
    except InputError as error:
        return "refused", [error.problem]
    try:
        started = oracle.of_job(site, job, checkout)
    except InputError as error:
        return "does not render", [error.problem]
    changed, added = oracle.differences(calls[0], started)
    changed += [f"adds {key}" for key in added if key not in ALWAYS_ADDED]
    return "differs" if changed else SAME, changed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="with its submodule `recipe`")
    parser.add_argument("--site", default="sunk", help="a site whose verl is the checkout's")
    parser.add_argument("--jobs", type=Path, help="keep the jobs in this folder")
    given = parser.parse_args()
    if not oracle.has_sandbox():
        parser.error("the sandbox needs user namespaces and overlayfs, and these scripts must not run outside it")
    checkout, results = given.checkout.resolve(), Counter[str]()
    site = os.path.abspath(given.site) if os.path.isfile(given.site) else given.site
    with tempfile.TemporaryDirectory() as scratch:
        (jobs := (given.jobs or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        os.chdir(checkout)
        for file in scripts(checkout):
            result, details = measure(checkout, file, site, jobs / f"{'-'.join(file.parts)}.toml")
            results[result] += 1
            if result != SAME:
                print(f"{file}: {result}", *details, sep="\n  ", flush=True)
    total = results.total() - results[NO_TRAINER]
    print(f"{results[SAME]} of {total} round-trip ({results[SAME] / max(total, 1):.1%}); {dict(results)}")


if __name__ == "__main__":
    main()
