"""A job's own code: whether it can be copied, and whether verl can call its reward. None of it is run."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from rlslurm.errors import InputError, nearest
from rlslurm.finding import Finding
from rlslurm.runs import code_files
from rlslurm.script import code
from rlslurm.script.plan import Plan
from rlslurm.script.quoting import expand
from rlslurm.workloads.verl import reward as verl_reward

SAMPLE = ("data_source", "solution_str", "ground_truth", "extra_info")


def _bound(tree: ast.Module) -> set[str]:
    """Every name that the file binds anywhere, which is more than it may export."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def _signature(plan: Plan, name: str, takes: ast.arguments) -> Iterator[Finding]:
    given = [*SAMPLE, *plan.settings.job.code.reward_kwargs]
    names = [argument.arg for argument in (*takes.args, *takes.kwonlyargs)]
    needed = [argument.arg for argument in takes.args[: max(len(takes.args) - len(takes.defaults), 0)]]
    needed += [
        argument.arg for argument, default in zip(takes.kwonlyargs, takes.kw_defaults, strict=True) if not default
    ]
    fix = f"def {name}({', '.join(SAMPLE)}=None, **kwargs)"
    if refused := [word for word in given if word not in names and not takes.kwarg]:
        yield Finding(
            "error", "code", f"verl passes {', '.join(refused)} by name, and {name} does not take it", fix=fix
        )
    elif lacking := [word for word in needed if word not in given and not word.startswith("reward_")]:
        problem = f"{name} needs {', '.join(lacking)}, which verl does not pass"
        yield Finding("error", "code", problem, fix=f"code.reward_kwargs, or {fix}")


def _reward(plan: Plan, file: Path, name: str) -> Iterator[Finding]:
    try:
        tree = ast.parse(file.read_bytes(), file.name)
    except (SyntaxError, ValueError, RecursionError) as error:
        # The image's Python may be newer than this one, and 3.12 takes more in an f-string.
        yield Finding("warning" if "f-string:" in str(error) else "error", "code", f"{file} is not Python: {error}")
        return
    if line := next((node.lineno for node in tree.body if isinstance(node, ast.ImportFrom) and node.level), 0):
        problem = f"{file}, line {line} has a relative import, and verl loads the file outside its package"
        yield Finding("error", "code", problem, fix="import it by its whole name")
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    if not {name, "*", "__getattr__"} & _bound(tree):
        fix = f'reward = "{verl_reward.named(plan.settings)[0]}:{nearest(name, functions)}"' if functions else ""
        yield Finding("error", "code", f"{file} has no function {name}", fix=fix)
    # Another reward manager or a decorator may call it in any way.
    managed = any(
        re.search(r"reward_manager(\.|$)", item.key) and item.value != "naive" for item in plan.work.overrides
    )
    if name in functions and not functions[name].decorator_list and not managed:
        yield from _signature(plan, name, functions[name].args)


def check(plan: Plan, project: Path) -> Iterator[Finding]:
    try:
        found = code_files.find(code.paths(plan.settings), project, project / "checkpoints")
    except InputError as error:
        yield Finding("error", "code", error.problem, error.details, error.fix)
        return
    for module, importer, reason in found.missed():
        problem = f"{importer} imports {module}, which {reason}, so the snapshot leaves it out"
        fix = f'add "{module}" to code.paths; or, for a key, name its variable in secrets and read os.environ'
        yield Finding("warning", "code", problem, fix=fix)
    file, name = verl_reward.named(plan.settings)
    if file:
        yield from _reward(plan, expand(file, project), name)
