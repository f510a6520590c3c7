"""What real bash gives a script's trainer, what the imported job gives it, and how Hydra reads both.

Nothing here uses the importer's own parsers.
"""

import re
import subprocess
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from rlslurm.config.settings import Request
from rlslurm.runner import trainer
from rlslurm.script.plan import make_plan
from rlslurm.script.read import Script
from rlslurm.script.render import render

TIME = datetime(2026, 3, 4, 5, 6, 7, tzinfo=timezone.utc)
VARIABLES = {"HOME": "/home/user", "USER": "user", "PATH": "/usr/bin:/usr/sbin", "TZ": "UTC"}
_SANDBOX = Path(__file__).with_name("sandbox.sh")
_KEY = r"[+~]*[A-Za-z_][\w./@-]*"


class Call(NamedTuple):
    words: list[str]
    env: dict[str, str]


def has_sandbox():
    return subprocess.run([_SANDBOX, _SANDBOX.parent, "bash", "-c", ":"], capture_output=True).returncode == 0


def _from_slurm(text):
    if not (nodes := re.search(r"^#SBATCH (?:--nodes=|-N ?)(\d+)", text, re.MULTILINE)):
        return {}
    each = re.search(r"^#SBATCH (?:--gpus-per-node=|--gres=gpu:)(?:\w+:)?(\d+)", text, re.MULTILINE)
    given = {"NNODES": nodes[1], "JOB_NUM_NODES": nodes[1], "JOB_NODELIST": "n1", "CPUS_PER_TASK": "8", "JOB_ID": "77"}
    given |= {"JOB_NAME": name[1]} if (name := re.search(r"^#SBATCH --job-name=(\S+)", text, re.MULTILINE)) else {}
    given |= {"GPUS_PER_NODE": each[1], "GPUS_ON_NODE": each[1]} if each else {}
    return {f"SLURM_{name}": value for name, value in given.items()}


def run(folder, file, arguments=(), variables=VARIABLES, accelerator="nvidia", seconds=20):
    """The script's calls of Python, and all that it prints."""
    text = (folder / file).read_text(errors="replace")
    env = {**variables, **_from_slurm(text), "FAKE_TIME": str(int(TIME.timestamp())), "FAKE_ACCELERATOR": accelerator}
    env |= {"SANDBOX_SECONDS": str(seconds)} | ({"SLURM_SUBMIT_DIR": str(folder)} if _from_slurm(text) else {})
    command = [_SANDBOX, folder, "bash", "-c", 'bash "$@"', "bash", file, *arguments]
    done = subprocess.run(command, env=env, capture_output=True)
    fields, calls = iter(done.stdout.decode(errors="replace").split("\0")[:-1]), []
    for count in fields:
        words = [next(fields) for _ in range(int(count))]
        calls.append(Call(words, dict(pair.partition("=")[::2] for pair in iter(fields.__next__, ""))))
    return calls, done.stderr[-4000:].decode(errors="replace")


def trainers(calls):
    """The calls with an override of a dotted key or a config's name; those that train come first."""
    found = [call for call in calls if any(re.match(rf"{_KEY}\.\w+=|--config-name", word) for word in call.words)]
    return sorted(found, key=lambda call: bool(re.search("main_(generation|eval)", " ".join(call.words[:4]))))


def of_job(site, job, project):
    """The rendered script's command, with the model and the run's directory as the overrides that they become."""
    plan = make_plan(Request(site, str(job)), project)
    script, model_key = Script(render(plan)), trainer.class_of(plan.settings.job.workload).model_key
    places = {model_key: script.words("JOB_MODEL"), "trainer.default_local_dir": script.words("JOB_RUN_DIR")}
    named = [f"{key}='{''.join(words)}'" for key, words in places.items() if "".join(words)]
    env = dict(pair.split("=", 1) for pair in script.words("JOB_ENV"))
    return Call([*script.words("JOB_COMMAND"), *named, *script.words("JOB_OVERRIDES")], env)


def hydra_reads(word):
    """An override's key, and its value with each part's type. A value that Hydra refuses counts as text."""
    try:
        override = OverridesParser.create().parse_override(word)
    except HydraException:
        return word.lstrip("+~").partition("=")[0], repr(word.partition("=")[2])
    return override.key_or_group, word if override.is_sweep_override() else repr(override.value())


def meaning(words):
    """The program with its options, and the last value of each key, with its + or ~."""
    words, keys = [word for word in words if word.strip()], {}
    if words[0] == "torchrun":
        start = next(at for at, word in enumerate(words) if word == "-m" or word.endswith(".py"))
        sizes = dict(re.findall(r"--(nnodes|nproc)[\w-]*[= ](\w+)", " ".join(words[:start])))
        nodes, each = sizes.get("nnodes", "1"), sizes.get("nproc", "1")
        if words[start + 1] == "verl.trainer.sft_trainer":  # Its twin on Ray has keys for what torchrun was told.
            twin = ["python", "-m", "verl.trainer.sft_trainer_ray", *words[start + 2 :]]
            return meaning([*twin, f"trainer.nnodes={nodes}", f"trainer.n_gpus_per_node={each}"])
        words = ["python", f"torchrun:{nodes}:{each}", *words[start:]]
    for word in words[1:]:
        if re.match(rf"{_KEY}=|~", word):
            key, value = hydra_reads(word)
            keys[key] = (re.match(r"[+~]*", word)[0] or keys.get(key, [""])[0].strip("~"), value)
    program = [word for word in words[1:] if word != "-u" and not re.match(rf"{_KEY}=|~", word)]
    return "\0".join(program).replace("-X\0", "-X").split("\0"), keys


def differences(script, job):
    """What the job loses or changes of a script's command, and the keys that it adds."""
    (program, wanted), (started, given) = meaning(script.words), meaning(job.words)
    changed = [f"{key}: {wanted[key]} became {given.get(key)}" for key in wanted if wanted[key] != given.get(key)]
    return [f"{program} became {started}"] * (program != started) + changed, [key for key in given if key not in wanted]
