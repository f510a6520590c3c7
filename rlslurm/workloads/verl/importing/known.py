"""Settle the arguments that hold a value which only a real run could give."""

import re

from rlslurm.config import overrides, secrets
from rlslurm.errors import InputError
from rlslurm.importer import missing
from rlslurm.importer.arguments import key_of
from rlslurm.importer.bash.expansion import how_to_give
from rlslurm.importer.bash.state import UNKNOWN, Trace, unknown_in

NODES, EACH, RUN_DIR = "trainer.nnodes", "trainer.n_gpus_per_node", "trainer.default_local_dir"
DERIVED = (NODES, EACH, RUN_DIR, "hydra.run.dir")
"""rlslurm has a value for each of these, so a job can do without the script's."""
_LABELS = ("trainer.experiment_name", "trainer.project_name")


def words(given: list[str], trace: Trace, origin: str) -> list[str]:
    """The words with no unknown value in them. A value that a job cannot do without is left for the user."""
    kept = []
    for at, word in enumerate(given):
        key, text = key_of(word), word.partition("=")[2]
        is_address = missing.is_address(text, trace)
        if (unknown_in(word) or is_address) and key and key in map(key_of, given[at + 1 :]):
            continue
        if name := next((trace.secrets[mark] for mark in UNKNOWN.findall(word) if mark in trace.secrets), ""):
            raise InputError(
                f"{origin} gives the secret ${name} to the trainer in {key or 'an argument'}, and verl logs its config",
                fix=f'take it out of the script, and read os.environ["{name}"] in your code; the job can then pass it',
            )
        cause = trace.world.cause(word) if unknown_in(word) else ""
        if key in DERIVED and (cause or not text):
            trace.notes[f"{key} is left to rlslurm, since it {f'needs {cause}' if cause else 'is empty'}"] = None
        elif cause and key in _LABELS and (label := re.sub(f"[-_./]?{UNKNOWN.pattern}", "", text).lstrip("-_./")):
            trace.notes[f"{key} lacks the part that is {cause}"] = None
            kept.append(f"{word.partition('=')[0]}={label}")
        elif cause and key in _LABELS:
            trace.notes[f"{key} is left out, since it is {cause}"] = None
        elif cause and (unset := re.match(r"\$(\w+), which is not set|\$(SLURM_ARRAY_TASK_ID)", cause)):
            problem = f"{key or 'an argument of the trainer'} in {origin} needs {cause}"
            raise InputError(problem, fix=how_to_give(unset[1] or unset[2]))
        elif key and (cause or is_address):
            secrets.refuse_word(UNKNOWN.sub("some-value", word), origin)
            trace.missing[key] = missing.described(text, trace)
            kept.append(f"{word.partition('=')[0]}={overrides.MISSING}")
        elif cause:
            raise InputError(
                f"an argument of the trainer in {origin} needs {cause}",
                "import runs none of the script's commands",
                fix="write the value into a copy of the script",
            )
        elif not word.strip():
            trace.notes["a blank argument, which Hydra would refuse, is left out: is there a space after a \\?"] = None
        else:
            kept.append(word)
            if key and missing.is_written(text, trace):
                trace.notes[f"{key} names a file that the script writes, and import does not: make it yourself"] = None
    for word in kept:
        secrets.refuse_word(word, origin)
        secrets.refuse_lookup(word, origin)
    secrets.refuse(("command",), [word for word in kept if not key_of(word)], origin)
    return kept
