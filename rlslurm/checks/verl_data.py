"""A verl job's data: readable, with the right columns, enough rows for a batch, and a reward function."""

import contextlib
import fnmatch
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

from rlslurm.checks import datafiles, verl_paths
from rlslurm.checks.datafiles import Contents, Unreadable
from rlslurm.checks.finding import Finding
from rlslurm.checks.verl_case import Case
from rlslurm.errors import nearest
from rlslurm.runs import places
from rlslurm.script.tasks import Inputs
from rlslurm.workloads.verl_config import Unknown
from rlslurm.workloads.verl_layout import BATCH

TRAIN, TEST = verl_paths.DATA
KNOWN_ROWS = {"openai/gsm8k": 7473}


def _scored_by_verl(case: Case) -> bool:
    """Whether rewards come from verl's own table of functions, with no function, manager or model of the user's."""
    table = "reward.custom_reward_function.path" if case.config.version >= (0, 8) else "custom_reward_function.path"
    words = (table, "reward_manager", "reward_model.enable", "agent_loop", "distillation")
    return not any(word in key and item.value for key, item in case.config.given.items() for word in words)


def _contents(case: Case, file: Path, found: Contents, raw: bool) -> Iterator[Finding]:
    """A `raw` file is the job's source, which rlslurm converts unless it is in verl's form already."""
    config = case.config
    has = f"it has: {', '.join(sorted(found.columns)) or 'no rows'}"
    if raw and not {"prompt", "reward_model"} <= found.columns:
        if not {"question", "answer"} <= found.columns:
            problem = f"{file} has neither the columns question and answer, nor verl's prompt and reward_model"
            yield Finding("error", "data", problem, (has,))
        return
    needed = [config["data.prompt_key"], *([config["data.reward_fn_key"], "reward_model"] * _scored_by_verl(case))]
    if missing := [str(name) for name in needed if name not in found.columns]:
        fix = (
            f"data.prompt_key={nearest(missing[0], found.columns)}" if missing[0] == needed[0] and found.columns else ""
        )
        yield Finding("error", "data", f"{file} has no column {' or '.join(missing)}", (has,), fix)
    scorers = case.release.scorers if case.release and _scored_by_verl(case) else []
    if unscored := sorted(
        name for name in found.sources if scorers and not any(fnmatch.fnmatchcase(name, p) for p in scorers)
    ):
        key = f"{'reward.' if config.version >= (0, 7) else ''}custom_reward_function.path"
        yield Finding(
            "error",
            "data",
            f"verl has no reward function for the data_source {', '.join(map(repr, unscored[:5]))} in {file}",
            (f"the nearest that it has is {nearest(unscored[0], scorers)}",),
            f"{key}=FILE, with a compute_score function in it",
            "reward-not-implemented",
        )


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


def _files(case: Case, inputs: Inputs, key: str) -> tuple[list[Path | None], bool]:
    """The files behind one of verl's two keys, and whether they are still to be converted."""
    split = "train" if key == TRAIN else "test"
    if key in case.config.given:
        return [verl_paths.on_host(case, text) for text in verl_paths.texts(case, key)], False
    if inputs.data and inputs.data not in inputs.missing:
        return [inputs.data / f"{split}.parquet"], False
    source = places.expand(case.plan.work.data, case.project)
    if os.path.isdir(source) and not case.plan.settings.job.data.config:
        kinds = (".parquet", ".jsonl", ".json", ".csv")
        return [*sorted(file for file in source.glob(f"{split}[.-]*") if file.suffix in kinds)], True
    return [source] if key == TRAIN and os.path.isfile(source) else [], True


def check(case: Case, inputs: Inputs) -> Iterator[Finding]:
    if "data.custom_cls.path" in case.config.given:
        yield Finding("unknown", "data", "the data was not checked: data.custom_cls reads it")
        return
    work, counts = case.plan.work, []
    with contextlib.suppress(Unknown):
        for key in (TRAIN, TEST):
            files, raw = _files(case, inputs, key)
            for file in files:
                found = None
                try:
                    if file and os.path.isfile(file):
                        found = datafiles.read(file, str(case.config["data.reward_fn_key"]))
                except Unreadable as error:
                    yield Finding(
                        "error", "data", f"{file} cannot be read as {file and file.suffix[1:]}", (str(error),)
                    )
                if file and found:
                    yield from _contents(case, file, found, raw)
                counts += [found.rows if found else None] if key == TRAIN else []
        bounds = [sum(filter(None, counts))] if counts and None not in counts else []
        if not bounds and TRAIN not in case.config.given and work.data in KNOWN_ROWS:
            bounds = [KNOWN_ROWS[work.data]]
        if not bounds and work.data != "generated":
            lacking = counts and not importlib.util.find_spec("pyarrow")
            fix = "pip install 'rlslurm[data]'" if lacking else ""
            yield Finding("unknown", "data", "the data is not at hand in a form that can be read here", fix=fix)
        cap = work.data_recipe.get("max_train_rows") or case.plan.settings.job.data.max_train_rows
        bounds += [int(cap)] if cap and TRAIN not in case.config.given else []
        if bounds:
            yield from _rows(case, min(bounds))
