"""Follow a script to its trainer, and find out which of the answers that import had to assume made a difference."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from rlslurm.errors import InputError
from rlslurm.importer.bash.state import MAX_COMMANDS, UNKNOWN, Call, Overflow, Question, Trace, Variable, World
from rlslurm.importer.bash.state import is_secret as holds_secret
from rlslurm.importer.bash.syntax import Place
from rlslurm.importer.programs import Script

MOST_RUNS = 300
# They describe the shell that import runs in, not the script's. So do Slurm's, if that shell is in a job.
_NOT_INHERITED = r"IFS|OLDPWD|_|CUDA_VISIBLE_DEVICES|RAY_ADDRESS"


class Invocation(NamedTuple):
    """How the user would run a script."""

    file: Path
    arguments: tuple[str, ...]
    variables: Mapping[str, str]
    folder: Path
    time: datetime


@dataclass(frozen=True)
class Source:
    script: Invocation
    text: str
    world: World
    trainers: Callable[[list[Call]], list[Call]]
    """Those of a run's calls that could become a job."""

    def run(self, flipped: frozenset[Question] = frozenset()) -> Trace:
        trace = Trace(self.world, flipped)
        hidden = _NOT_INHERITED + "|SLURM_(?!ARRAY_TASK_ID).*" * ("SLURM_JOB_ID" in self.script.variables)
        given = {name: value for name, value in self.script.variables.items() if not re.fullmatch(hidden, name)}
        variables = {name: Variable({0: value}, "x") for name, value in given.items()}
        shell = Script(trace, str(self.script.folder), [variables], [], trace.printed)
        batch = self.text if re.search(r"^#SBATCH\s", self.text, re.MULTILINE) else ""
        try:
            shell.follow(self.text, Place("", 1), [str(self.script.file), *self.script.arguments], batch)
        except (Overflow, RecursionError) as error:
            why = error if isinstance(error, Overflow) else "its functions or scripts call each other without end"
            if self.trainers(trace.calls):
                trace.notes[f"import stopped at {shell.place}, since {why}"] = None
            elif not flipped:
                raise InputError(f"{self.script.file} cannot be followed to its end: {why}") from None
        for at, call in enumerate(trace.calls):
            env = {name: one._replace(items={0: trace.without_secrets(one.items[0])}) for name, one in call.env.items()}
            trace.calls[at] = call._replace(words=list(map(trace.without_secrets, call.words)), env=env)
        return trace

    def later(self) -> "Source":
        """The same script at a time that differs in every field."""
        return replace(self, world=replace(self.world, now=self.world.now + timedelta(days=400, seconds=3661)))


def to_trainer(source: Source) -> Trace:
    """The run that reaches a trainer with the fewest unlikely answers, such as that a missing file is there."""
    first = source.run()
    waiting, seen, commands = [first], {first.flipped}, 0
    while waiting and len(seen) < MOST_RUNS and commands < MAX_COMMANDS:
        if source.trainers((trace := waiting.pop()).calls):
            return trace
        # The answer just before the script ends is the likeliest to be why it ended. It is tried first.
        for flipped in {trace.flipped | {question}: None for question in trace.questions}:
            if flipped not in seen and len(seen) < MOST_RUNS and commands < MAX_COMMANDS:
                seen.add(flipped)
                waiting.append(source.run(flipped))
                commands += waiting[-1].commands
        if found := [trace for trace in waiting if source.trainers(trace.calls)]:
            return found[-1]
    raise _no_trainer(source, first)


def _no_trainer(source: Source, trace: Trace) -> InputError:
    if trace.end:
        place, stop = trace.end
        if stop.problem:
            return InputError(
                f"{source.script.file} stops at {place}, before any trainer: {stop.problem}", fix=stop.fix
            )
        said = UNKNOWN.sub("…", trace.without_secrets("".join(trace.printed[-2:]))).strip().splitlines()[-3:]
        return InputError(
            f"{source.script.file} exits at {place}, before any trainer",
            *(f"it prints: {line[:200]}" for line in said if line.strip("…") and not holds_secret("text", line)),
            fix=f"give what it needs, as you would to run it: NAME=VALUE rlslurm import {source.script.file} ARGUMENT…",
        )
    others = [f"{place}: {what}" for place, what in trace.left_out]
    return InputError(
        f"{source.script.file} starts no trainer that import can see",
        "it looks for python or torchrun with Hydra's overrides, also inside srun, a container or `ray job submit`",
        *others[:10],
        *[f"and {len(others) - 10} more commands"] * (len(others) > 10),
        fix=f"cd {source.script.file.parent}, if it is run from there" if "cannot be read" in "".join(others) else "",
    )


def alternatives(source: Source, trace: Trace, call: Call) -> Iterator[tuple[Question, Call]]:
    """The trainer's call with each answer changed, and with those changed too that only come up then.

    A run in which the script gives up shows nothing.
    """
    commands, known = 0, [one.words for one in source.trainers(trace.calls)]
    waiting = [(question, trace.flipped ^ {question}, set(trace.questions)) for question in trace.questions]
    for question, flipped, asked in waiting:
        if commands > 4 * MAX_COMMANDS:
            raise InputError(f"{source.script.file} has too many branches on commands that import does not run")
        other = source.run(flipped)
        commands += other.commands
        new = [one for one in other.questions if one not in asked and one.is_guess and len(waiting) < MOST_RUNS]
        waiting += [(question, flipped | {one}, asked | set(other.questions)) for one in new]
        calls = source.trainers(other.calls)
        rivals = [one for one in calls if one.words == call.words] or [one for one in calls if one.words not in known]
        yield from ((question, rival) for rival in rivals[:1])


def relative(path: str, folder: Path) -> str:
    return os.path.relpath(path, folder) if Path(path).is_relative_to(folder) else path
