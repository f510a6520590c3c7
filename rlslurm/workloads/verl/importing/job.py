"""Make the job that gives a script's trainer the same arguments, and say what it leaves out."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rlslurm.config import settings
from rlslurm.errors import InputError
from rlslurm.importer import arguments, environment, following, job_file, mounts, python_call, remarks, sbatch
from rlslurm.importer.arguments import Arguments, key_of
from rlslurm.importer.bash.state import MAX_TEXT, UNKNOWN, Call, Trace, World, read_text, unknown_in
from rlslurm.importer.following import Invocation, Source
from rlslurm.importer.programs import described
from rlslurm.importer.python_call import PythonCall
from rlslurm.runner import trainer
from rlslurm.script.read import Script
from rlslurm.workloads.verl.importing import known, sizes, trainers
from rlslurm.workloads.verl.node import COMMAND


class Imported(NamedTuple):
    job: str
    """The TOML."""
    remarks: list[str]
    """What was left out, and what to look at."""
    is_whole: bool
    """If not, it has values that the user must fill in before it renders."""

    def text(self) -> str:
        return self.job + "".join(f"\n{line}" for line in job_file.comments(self.remarks)) + "\n" * bool(self.remarks)


def imported(script: Invocation, site_name: str, number: int = 1) -> Imported:
    """`number` picks one of the script's trainers."""
    file, project = script.file, script.folder
    site = settings.load_site(site_name, project) if site_name else None
    world = World(script.time, site.node.accelerator if site else "", site.node.devices if site else None)
    if _is_rendered(file):
        raise InputError(f"rlslurm rendered {file}, so it has a job already", fix=f"rlslurm submit {file}")
    source = Source(script, read_text(file), world, trainers.among)
    trace = following.to_trainer(source)
    calls = trainers.among(trace.calls)
    if number > len(calls):
        raise InputError(f"--call is {number}, and {file} starts {len(calls)} trainer(s)")
    call = calls[number - 1]
    trace.left_out.pop((call.place, described(call.words)))
    for other in (other for other in calls if other is not call):
        trace.left_out.pop((other.place, described(other.words)), None)
        trace.left_out[other.place, f"{described(other.words)}, which --call {calls.index(other) + 1} imports"] = None

    undecided = _undecided(source, trace, call)
    started = python_call.of(call.words)
    if unknown_in(*started.program):
        raise InputError(f"the trainer's name at {call.place} of {file} needs {world.cause(''.join(started.program))}")
    for word in script.arguments:
        if "." in key_of(word) and key_of(word) not in map(key_of, started.arguments):
            raise InputError(
                f"{file} does not pass {key_of(word)} on to its trainer", fix="add it to the job afterwards"
            )
    given = arguments.sort(known.words(started.arguments, trace, str(file)), trace)
    _note_times(source, trace, started, number - 1)
    env = environment.sort(call, trace, undecided)
    asked, workload = sbatch.options(call.batch), trainers.workload(started)
    nodes = sizes.nodes(started, given, asked, site)
    keys = {
        "description": f"Imported from {file.name}",
        "workload": "" if workload == "verl" else workload,
        "nodes": nodes,
        "time": sbatch.time(asked),
        "model": _model(given, workload, env.job, trace),
        "command": _command(started, given),
        "verl.verbatim": workload == "verl",
        "mounts": mounts.of(call, given, env.job, project, trace),
        "secrets": env.secrets,
        **_code(started, call, env.python_path, source, trace),
    }
    text = job_file.text(keys, given, env.job)
    if re.search(r"\\U0000d[89a-f]", text.replace("\\\\", "")):
        raise InputError(f"{file} gives the trainer text that is not UTF-8", fix="save it as UTF-8")
    if call.folder != str(project):
        folder = UNKNOWN.sub("…", call.folder)
        trace.notes[f"the script starts the trainer in {folder}, and a job starts it where you submit"] = None
    for_site = dict(sbatch.site_keys(asked)) | {f"env.{name}": value for name, value in env.site.items()}
    return Imported(text, list(remarks.of(trace, sbatch.replaced(asked), for_site, site)), not trace.missing)


def _is_rendered(file: Path) -> bool:
    """Such a script is too large to import, and its top tells."""
    if not file.is_file():
        return False
    with file.open(errors="replace") as stream:
        return bool(Script(stream.read(MAX_TEXT)).format)


def _arguments(call: Call) -> dict[str, str]:
    started = python_call.of(call.words)
    return {key_of(word) or word: word for word in (*started.program, *started.arguments)}


def _differing(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    return [key for key in {**one, **other} if one.get(key) != other.get(key)]


def _undecided(source: Source, trace: Trace, call: Call) -> set[str]:
    """Refuse a script whose arguments rest on a guess. The result is the variables that do."""
    names = set[str]()
    for question, other in following.alternatives(source, trace, call):
        keys = [key if key_of(f"{key}=") else "an argument" for key in _differing(_arguments(call), _arguments(other))]
        about = UNKNOWN.sub("…", question.about)
        if question.is_guess and keys:
            raise InputError(
                f"{', '.join(keys[:5])} of {source.script.file} depends on {about}",
                f"the script branches on it at {question.place}; import runs none of its commands",
                fix="in a copy of the script, keep only the branch that you want",
            )
        if question.is_guess:
            variables = environment.exported(other)
            names.update(_differing(environment.exported(call), variables))
            call.env.update({name: other.env[name] for name in variables.keys() - call.env.keys()})
        elif keys:
            trace.notes[f"{', '.join(keys[:5])} depends on {about}, as import finds it now ({question.place})"] = None
    return names


def _note_times(source: Source, trace: Trace, started: PythonCall, index: int) -> None:
    for later in trainers.among(source.later().run(trace.flipped).calls)[index:][:1]:
        keys = [key_of(word) or "an argument" for word in started.arguments if word not in later.words]
        trace.notes |= {f"the time in {', '.join(keys)} is that of the import, not of the run": None} if keys else {}


def _model(given: Arguments, workload: str, env: Mapping[str, str], trace: Trace) -> str:
    """As the key `model`, a hub's model is downloaded once, and a folder is mounted."""
    key = trainer.class_of(workload).model_key
    path = given.values.get(key)
    if key and path is None and not given.words:
        trace.notes[f"the trainer gets no {key}, so the job needs a `model`"] = None
    # With these, the name means a model in the user's own cache, or on another hub.
    is_elsewhere = any(re.search("_OFFLINE|MODELSCOPE", name) and env[name].lower() in ("1", "true") for name in env)
    if not isinstance(path, str) or path == "null" or not re.fullmatch(r"[\w./@+-]+", path):
        return ""
    return "" if is_elsewhere and not path.startswith(("/", ".")) else str(given.values.pop(key))


def _command(started: PythonCall, given: Arguments) -> list[str]:
    if trainers.workload(started) == "verl-sft":  # Its trainer on Ray takes the same arguments as that under torchrun.
        return ["python3", "-m", trainers.SFT_ON_RAY, *given.words] if given.words else []
    start = ["python3"]
    if started.torchrun is not None:
        start = ["torchrun", "--standalone", f"--nproc-per-node={sizes.processes(started) or 'auto'}"]
    command = [*start, *started.program, *given.words]
    return [] if command == COMMAND else command


def _version(checkout: Path) -> str:
    file = checkout / "verl/version/version"
    return "".join(re.findall(r"^\d[\w.]{0,30}", read_text(file))) if os.path.isfile(file) else ""


def _fork(folders: list[str], project: Path, trace: Trace) -> str:
    """The first of these folders from which Python would import verl."""
    if found := next((one for one in folders if os.path.isfile(project / one / "verl/__init__.py")), ""):
        return found
    if os.path.isfile(project / "verl/verl/__init__.py"):
        trace.notes['the job uses the site\'s verl; if the script uses the checkout here, add code.verl = "verl"'] = (
            None
        )
    return ""


def _code(started: PythonCall, call: Call, python_path: list[str], source: Source, trace: Trace) -> dict[str, object]:
    """The user's own program and verl, and the folders that the script adds to PYTHONPATH."""
    is_module = "-m" in started.program
    own = started.name.rpartition(".")[0].replace(".", "/") or f"{started.name}.py" if is_module else started.name
    found = [own] if not re.match("verl(/|$)", own) and os.path.exists(source.script.folder / own) else []
    for text in python_path:
        path = os.path.normpath(os.path.join(call.folder, text))
        if text in source.script.variables.get("PYTHONPATH", "").split(":") or path == str(source.script.folder):
            continue
        if re.fullmatch(r"[\w./@+-]+", path) and os.path.isdir(path):
            found.append(following.relative(path, source.script.folder))
        else:
            place = call.env["PYTHONPATH"].place or call.place
            trace.left_out[place, f"{UNKNOWN.sub('…', text)} on $PYTHONPATH, which is not here"] = None
    project = source.script.folder
    folders = [following.relative(call.folder, project), *found]
    fork = _fork(folders, project, trace) if trainers.workload(started) != "ray" else ""
    paths = [path for path in dict.fromkeys(found) if path != fork]
    return {"code.verl": fork, "code.verl_version": fork and _version(project / fork), "code.paths": paths}
