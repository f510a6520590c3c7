"""What a run's latest job was given, from the run's own files. Its site and its job may have changed since."""

from rlslurm.config.listing import Entry
from rlslurm.runs.directory import Run
from rlslurm.script.read import Script


def entries(run: Run) -> list[Entry]:
    script, origin = Script(run.script.read_text(errors="replace")), run.script.name
    stated = {name: words for name, words in script.stated.items() if any(words)}
    own = [(word, origin) for word in stated.pop("JOB_OVERRIDES", [])]
    own += [(word, "an argument") for job in run.jobs[-1:] for word in job.args]
    last = {word.lstrip("+~").partition("=")[0]: (word.partition("="), source) for word, source in own}
    return [
        *(Entry(f"sbatch.{line.name}", line.value or True, origin) for line in script.directives),
        *(Entry(name, words if words[1:] else words[0], origin) for name, words in stated.items()),
        *(Entry(name, value, "the environment") for job in run.jobs[-1:] for name, value in job.env.items()),
        *(Entry(f"overrides.{key}", value, source) for (key, _, value), source in last.values()),
    ]
