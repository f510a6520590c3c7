"""A verl job's data: readable, with the right columns, enough rows for a batch, and a reward function."""

import contextlib
import fnmatch
import importlib.util
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from rlslurm import extras
from rlslurm.checks import datafiles, verl_paths, verl_sources
from rlslurm.checks.datafiles import Contents, Unreadable
from rlslurm.checks.finding import Finding, soften
from rlslurm.checks.verl_case import Case
from rlslurm.errors import nearest
from rlslurm.runs.inputs import Inputs
from rlslurm.script import data
from rlslurm.workloads import verl_reward
from rlslurm.workloads.verl_config import Unknown
from rlslurm.workloads.verl_layout import BATCH

TRAIN, TEST = verl_paths.DATA
STEPS, EPOCHS = "trainer.total_training_steps", "trainer.total_epochs"


def _scored_by_verl(case: Case) -> bool:
    """Whether rewards come from verl's own table of functions, with no function, manager or model of the user's."""
    paths = (f"{key}.path" for key in verl_reward.keys_read(case.config.version))
    words = (*paths, "reward_manager", "reward_model.enable", "agent_loop", "distillation")
    overridden = any(word in key and item.value for key, item in case.config.given.items() for word in words)
    return not (overridden or case.plan.settings.job.code.reward)


def _unscored(case: Case, names: Iterable[str], where: object, mapped: bool = False) -> Iterator[Finding]:
    scorers = case.release.scorers if case.release and _scored_by_verl(case) else []
    if unscored := sorted(name for name in names if scorers and not any(fnmatch.fnmatchcase(name, p) for p in scorers)):
        other = '; or [data] name = "openai/gsm8k", to compare what follows ####' if mapped else ""
        yield Finding(
            "error",
            "data",
            f"verl has no reward function for the data_source {', '.join(map(repr, unscored[:5]))} in {where}",
            (f"the nearest that it has is {nearest(unscored[0], scorers)}",),
            f'[code] reward = "reward.py", with a compute_score function in it{other}',
            "reward-not-implemented",
        )


def _contents(case: Case, file: Path, found: Contents) -> Iterator[Finding]:
    config = case.config
    has = f"it has: {', '.join(sorted(found.columns)) or 'no rows'}"
    needed = [config["data.prompt_key"], *([config["data.reward_fn_key"], "reward_model"] * _scored_by_verl(case))]
    if missing := [str(name) for name in needed if name not in found.columns]:
        fix = (
            f"data.prompt_key={nearest(missing[0], found.columns)}" if missing[0] == needed[0] and found.columns else ""
        )
        yield Finding("error", "data", f"{file} has no column {' or '.join(missing)}", (has,), fix)
    yield from _unscored(case, found.sources, file)


def _rows(case: Case, rows: int) -> Iterator[Finding]:
    config = case.config
    key = "data.gen_batch_size" if config.get("data.gen_batch_size") else BATCH
    cap = config.get("data.train_max_samples")
    rows = min(rows, cap) if type(cap) is int and cap > 0 else rows
    if rows < config.count(key):
        yield Finding(
            "error",
            "rows",
            f"the training data has at most {rows} rows, and one batch takes {config[key]}",
            case.sources(key),
            f"more data, or {key}={1 << rows.bit_length() - 1} with a mini-batch no larger" if rows else "more data",
        )
    elif key == BATCH and (steps := config.count(STEPS)) > (each := rows // config[key]) * config.count(EPOCHS):
        yield Finding(
            "error",
            "rows",
            f"the epochs end at step {each * config[EPOCHS]} of {steps}: "
            f"at most {rows} rows in batches of {config[key]} give {each} step(s) each",
            case.sources(STEPS, EPOCHS, key),
            f"{EPOCHS}={-(-steps // each)}",
        )


def _ready(case: Case, file: Path | None, found: list[Finding]) -> int | None:
    """Check a file that is in verl's form, and count its rows."""
    try:
        key = str(case.config["data.reward_fn_key"])
        contents = datafiles.read(file, key) if file and os.path.isfile(file) else None
    except Unreadable as error:
        found.append(Finding("error", "data", f"{file} cannot be read as {file and file.suffix[1:]}", (str(error),)))
        return None
    found += _contents(case, file, contents) if file and contents else []
    return contents.rows if contents else None


def _survey(case: Case, inputs: Inputs, certain: list[Finding], found: list[Finding]) -> None:
    """What the conversion would refuse is `certain`. The rest depends on verl."""
    given, counts = case.config.given, list[int | None]()
    cached = inputs.data if inputs.data not in inputs.missing else None
    specs = [] if cached else data.sources(case.plan.settings, case.plan.work)
    for spec, source in zip(specs, verl_sources.survey(specs, case.project), strict=True):
        certain += source.findings
        found += _unscored(case, source.names, spec["source"], mapped=True)
        for file in source.ready:
            _ready(case, file, found)
        counts += [] if TRAIN in given else [source.rows]
    for key, split in ((TRAIN, "train"), (TEST, "test")):
        files = [verl_paths.on_host(case, text) for text in verl_paths.texts(case, key)]
        files += [cached / f"{split}.parquet"] if cached and key not in given else []
        counts += [_ready(case, file, found) for file in files] * (key == TRAIN)
    if counts and None not in counts:
        found += _rows(case, sum(filter(None, counts)))
    elif not certain:
        fix = "" if importlib.util.find_spec("pyarrow") else extras.hint("data")
        found.append(Finding("unknown", "data", "the data is not at hand in a form that can be read here", fix=fix))


def check(case: Case, inputs: Inputs, sure: bool) -> Iterator[Finding]:
    """Unless the verl is `sure`, what only verl would refuse is a warning."""
    if "data.custom_cls.path" in case.config.given:
        yield Finding("unknown", "data", "the data was not checked: data.custom_cls reads it")
        return
    certain: list[Finding] = []
    found: list[Finding] = []
    with contextlib.suppress(Unknown):
        _survey(case, inputs, certain, found)
    yield from certain
    yield from soften(found, sure)
