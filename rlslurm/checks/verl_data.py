"""A verl job's data: readable, with the right columns, enough rows for a batch, and a reward function."""

import contextlib
import fnmatch
import importlib.util
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from rlslurm import extras
from rlslurm.checks import datafiles, verl_paths, verl_sources
from rlslurm.checks.datafiles import Columns, Contents, Unreadable
from rlslurm.checks.verl_case import Case
from rlslurm.errors import nearest
from rlslurm.finding import Finding, soften
from rlslurm.runs.inputs import Inputs
from rlslurm.script import data
from rlslurm.workloads.verl import reward as verl_reward
from rlslurm.workloads.verl.config import Unknown
from rlslurm.workloads.verl.layout import BATCH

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


def _contents(case: Case, file: object, found: Contents, mapped: bool = False) -> Iterator[Finding]:
    config = case.config
    has = f"it has: {', '.join(sorted(found.columns)) or 'no rows'}"
    needed = [config["data.prompt_key"], *([config["data.reward_fn_key"], "reward_model"] * _scored_by_verl(case))]
    if missing := [str(name) for name in needed if name not in found.columns]:
        fix = (
            f"data.prompt_key={nearest(missing[0], found.columns)}" if missing[0] == needed[0] and found.columns else ""
        )
        yield Finding("error", "data", f"{file} has no column {' or '.join(missing)}", (has,), fix)
    yield from _unscored(case, found.sources, file, mapped)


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


def _columns(case: Case) -> Columns:
    prompt, source = str(case.config["data.prompt_key"]), str(case.config["data.reward_fn_key"])
    return Columns(prompt, source, tuple(data.media(case.plan.work).items()))


def _ready(case: Case, file: Path | None, found: list[Finding]) -> Contents | None:
    """Check a file that is in verl's form."""
    try:
        contents = datafiles.read(file, _columns(case)) if file and os.path.isfile(file) else None
    except Unreadable as error:
        found.append(Finding("error", "data", f"{file} cannot be read as {file and file.suffix[1:]}", (str(error),)))
        return None
    found += _contents(case, file, contents) if contents else []
    return contents


def _overlap(case: Case, train: list[Contents | None], test: list[Contents | None]) -> Iterator[Finding]:
    """verl reads the files in overrides as they are, so nothing drops the prompts that both sides have."""
    if count := datafiles.shared_prompts(filter(None, train), filter(None, test)):
        yield Finding(
            "error",
            "data",
            f"{count:,} prompt(s) would be both trained and validated on",
            tuple(f"{key} comes from {item.origin}" for key, item in case.config.given.items() if key in (TRAIN, TEST)),
            "name the files in [data] and [[data.validation]], which drops those from training; "
            "or --set data.allow_overlap=true",
        )
    elif any(found is None or found.prompts is None for found in (*train, *test)):
        problem = "not all prompts could be read here, so some may be both trained and validated on"
        yield Finding("unknown", "data", problem, fix="name the files in [data] and [[data.validation]]")


def _survey(case: Case, inputs: Inputs, certain: list[Finding], found: list[Finding]) -> None:
    """What the conversion would refuse is `certain`. The rest depends on verl."""
    given, settings, work = case.config.given, case.plan.settings, case.plan.work
    cached = inputs.data if inputs.data not in inputs.missing else None
    source = verl_sources.Survey()
    if specs := [] if cached else data.sources(settings, work):
        source = verl_sources.survey(specs, data.recipe(settings, work), case.project, _columns(case))
        certain += source.findings
        converted = list(source.splits.values())
        found += (finding for contents in converted for finding in _contents(case, work.data, contents, mapped=True))
        found += _unscored(case, source.names.difference(*(c.sources for c in converted)), work.data, mapped=True)
    sides: dict[str, list[Contents | None]] = {}
    for key, split in ((TRAIN, "train"), (TEST, "test")):
        if key in given:
            files = [verl_paths.on_host(case, text) for text in verl_paths.texts(case, key)]
            sides[key] = [_ready(case, file, found) for file in files] or [None]
        elif cached:
            sides[key] = [_ready(case, cached / f"{split}.parquet", found)]
        else:
            sides[key] = [source.splits.get(split), *([] if source.whole else [None])]
    counts = [source.rows] if specs and TRAIN not in given else [one.rows if one else None for one in sides[TRAIN]]
    if (TRAIN in given or TEST in given) and not settings.job.data.allow_overlap:
        overlap = _overlap(case, sides[TRAIN], sides[TEST])
        certain += (finding for finding in overlap if finding.level == "error" or None not in counts)
    if None not in counts:
        found += _rows(case, sum(filter(None, counts)))
    elif not any(finding.level != "note" for finding in certain):
        fix = "" if importlib.util.find_spec("pyarrow") else extras.hint("data")
        found.append(Finding("unknown", "data", "the data is not at hand in a form that can be read here", fix=fix))


def _unused(case: Case) -> Iterator[Finding]:
    settings = case.plan.settings
    if settings.job.data.validation and any(one.held_out for one in (settings.job.data, *settings.job.data.more)):
        yield Finding("warning", "data", "held_out is not used: with data.validation, nothing is held out")


def for_any_trainer(case: Case, inputs: Inputs) -> list[Finding]:
    """The errors that do not depend on verl's settings: those of the conversion, and prompts on both sides."""
    certain: list[Finding] = []
    with contextlib.suppress(Unknown):
        _survey(case, inputs, certain, [])
    return [
        finding for finding in certain if finding.level == "error" and "data.custom_cls.path" not in case.config.given
    ]


def check(case: Case, inputs: Inputs, sure: bool) -> Iterator[Finding]:
    """Unless the verl is `sure`, what only verl would refuse is a warning."""
    if "data.custom_cls.path" in case.config.given:
        yield Finding("unknown", "data", "the data was not checked: data.custom_cls reads it")
        return
    certain: list[Finding] = []
    found: list[Finding] = []
    with contextlib.suppress(Unknown):
        _survey(case, inputs, certain, found)
    yield from _unused(case)
    yield from certain
    yield from soften(found, sure)
