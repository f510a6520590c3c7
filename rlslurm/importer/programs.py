"""Stand in for the programs that a script starts: look through launchers and shells, and note calls of Python."""

import contextlib
import itertools
import os
import re
from dataclasses import dataclass, replace

import yaml

from rlslurm.importer import sbatch
from rlslurm.importer.bash.parser import parse
from rlslurm.importer.bash.shell import Shell
from rlslurm.importer.bash.state import LINE, UNKNOWN, Call, Status, Variable, unknown_in
from rlslurm.importer.bash.syntax import Place

PYTHON = r"python[\d.]*(\.sh)?|torchrun"
_SHELLS = r"(ba|da|z)?sh"
# Each of these starts the command that follows its own options.
_PLAIN_WRAPPERS = "env|nohup|setsid|stdbuf|time|nice|exec"
_WRAPPERS = (
    f"{_PLAIN_WRAPPERS}|timeout|numactl|taskset|sudo|srun|salloc|mpirun|uv|poetry|pixi|conda|mamba|micromamba"
    "|apptainer|singularity|docker|podman|podman-hpc|enroot|shifter|nsys"
)
_NAMING_OPTIONS = ("-n", "--name", "-J", "--job-name", "-p", "--partition", "--python", "--container-name", "--extra")
_MOUNTING_OPTIONS = r"(--bind|-B|--volume|-v|--container-mounts|--mount)(?:=(.*))?"
# With these, the second word says what the command does, and is no secret.
_WITH_VERBS = r"pip3?|ray|git|module|conda|mamba|uv|wandb|hf|huggingface-cli|apt(-get)?|docker|scontrol|apptainer"
_NO_SERVERS = r"ray\b.*|sleep|tail|tee|watch|\w+-smi"
_ASSUMED_ACCELERATOR = "nvidia"
_PROBES = {"torch_npu": "ascend", "npu-smi": "ascend", "rocm-smi": "rocm", "amd-smi": "rocm", "nvidia-smi": "nvidia"}


def name_of(word: str) -> str:
    return os.path.basename(word)


def described(words: list[str]) -> str:
    """A command's name. Its arguments are left off, since one may be a secret."""
    name = name_of(words[0])
    if re.fullmatch(r"[+~]*[A-Za-z_]\w*(\.\w+)+=.*", words[0], re.DOTALL):
        return f"{words[0].partition('=')[0]}=…, which is not part of a command: is a \\ missing before it?"
    if re.fullmatch(PYTHON, name):
        pairs = itertools.pairwise(words)
        name += next((f" {'-m ' * (a == '-m')}{name_of(b)}" for a, b in pairs if a == "-m" or b.endswith(".py")), "")
    elif re.fullmatch(_WITH_VERBS, name) and words[1:] and re.fullmatch("[a-z-]{1,12}", words[1]):
        name += f" {words[1]}"
    return UNKNOWN.sub("…", re.sub("=.*", "=…", name, flags=re.DOTALL))[:60]


@dataclass
class Script(Shell):
    def start(self, words: list[str]) -> Status:
        name, rest = name_of(words[0]), words[1:]
        if (status := self._probe(words)) is not None:
            return status
        if re.fullmatch(_WRAPPERS, name) and (inner := _inner(words)):
            if not re.fullmatch(f"{_PLAIN_WRAPPERS}|srun", name):
                self.leave_out(f"{described(words)} around the command")
            elif any(word.startswith(("--container-image", "--environment")) for word in words[1:inner]):
                self.leave_out("srun's container around the command")
            return self._wrapped(words[1:inner]).start(words[inner:])
        if name == "ray" and rest[:2] == ["job", "submit"] and (inner := _inner(words)):
            return self._ray_job(words[3:inner]).start(words[inner:])
        if re.fullmatch(_SHELLS, name) or name == "sbatch" or self._is_script(words[0]):
            return self._child(words)
        if re.fullmatch(PYTHON, name) or (unknown_in(name) and "-m" in rest[:2]):
            words = ["python3", *rest] if unknown_in(name) else words
            self.trace.calls.append(Call(self.place, words, self.exported(), self.folder, self.mounts, self.batch))
        return self._skipped(words)

    def _skipped(self, words: list[str], why: str = "") -> Status:
        if unknown_in(name_of(words[0])):
            why = f", a command that is named by {self.trace.world.cause(name_of(words[0]))}"
        for word in words[2:] if "login" in words[1:3] else ():
            if len(key := word.rpartition("=")[2]) >= 20 and not word.startswith(("http", "--add", "--host")):
                self.trace.hide(f"{name_of(words[0]).partition('-')[0].upper()}_KEY", key)
        self.leave_out(what := described(words) + why)
        if re.search(r"serve|^vllm", what) or self.is_background and not re.fullmatch(_NO_SERVERS, what):
            self.trace.servers.add(what)
        # Whatever is made of an unknown text is best named after where that came from.
        self.output.append((unknown_in(*self.input) or self.unknown(f"the output of `{described(words)}`")) + "\n")
        return self.unknown(f"whether `{described(words)}` succeeds")

    def _probe(self, words: list[str]) -> Status | None:
        """Answer a question about the accelerators from the site."""
        world, text = self.trace.world, " ".join([name_of(words[0]), *words[1:]])
        asked = (
            rf"(?:(?:{PYTHON}) -c import |which |command -v |type (?:-[pP] )?)(?P<name>[\w-]+)|(?P<tool>[\w-]+)( .*)?"
        )
        match = re.fullmatch(asked, text)
        if not match or (name := match["name"] or match["tool"]) not in _PROBES:
            return None
        is_listing = name == "nvidia-smi" and re.search(
            r" -L\b|--list-gpus|--query-gpu=(index|name|uuid) .*noheader", text
        )
        devices = world.devices or self.get("SLURM_GPUS_ON_NODE") or ""
        if not world.accelerator and _PROBES[name] != _ASSUMED_ACCELERATOR:
            self.trace.notes[f"{self.place} looks for {name}; without --site, NVIDIA's devices are assumed"] = None
        if _PROBES[name] != (world.accelerator or _ASSUMED_ACCELERATOR):
            return 1
        if name == "torch_npu":
            return 0
        if not (is_listing and str(devices).isdecimal()):
            self._skipped(words)
        elif "=index" in text:
            self.output += (f"{index}\n" for index in range(min(int(devices), 1024)))
        else:
            self.output += [self.unknown(f"{LINE} `nvidia-smi`") + "\n"] * min(int(devices), 1024)
        return 0

    def _wrapped(self, options: list[str]) -> "Script":
        """The shell inside a launcher, with the variables and the mounts of its options."""
        inner = self.fork()
        for before, word in itertools.pairwise(["", *options]):
            mounting = re.fullmatch(_MOUNTING_OPTIONS, word if word.startswith("-") else f"{before}={word}")
            if mounting and mounting[2]:
                inner.mounts += _mounts(mounting[2])
            elif before in ("-u", "--unset"):
                inner.unset(word)
            elif word.startswith("--export=") or before == "--export":
                inner.export(word.removeprefix("--export=").split(","))
            else:
                inner.export([word.removeprefix("--env=")])
        return inner

    def export(self, pairs: list[str]) -> None:
        for name, equals, value in (pair.partition("=") for pair in pairs):
            if equals and name.isidentifier():
                self.store(name, {0: self.trace.hidden(name, value)}, "x")

    def _ray_job(self, options: list[str]) -> "Script":
        inner = self.fork()
        words = [piece for word in options for piece in (word.split("=", 1) if word.startswith("--") else [word])]
        given = dict(itertools.pairwise(words))
        file, settings = given.get("--runtime-env"), None
        text = self.read(file) if file else given.get("--runtime-env-json", "{}")
        with contextlib.suppress(yaml.YAMLError, RecursionError):
            # YAML refuses the characters that stand for unknown values. Its escapes give them back.
            escaped = UNKNOWN.sub(lambda match: f"\\u{ord(match[0]):x}", text or "")
            settings = yaml.load(escaped, yaml.BaseLoader)
        if not isinstance(settings, dict):
            self.leave_out(f"Ray's runtime environment{f' {self.shown(file)}' if file else ''}, which cannot be read")
            settings = {}
        variables = settings.pop("env_vars", None)
        for name, value in variables.items() if isinstance(variables, dict) else ():
            if isinstance(value, str):  # Ray expands ${NAME} there.
                value = re.sub(r"\$\{(\w+)\}", lambda name: self.trace.hidden(name[1], self.get(name[1]) or ""), value)
                inner.export([f"{name}={value}"])
        for key in sorted(settings.keys() - {"working_dir", "excludes"}):
            self.leave_out(f"`{UNKNOWN.sub('…', key)[:40]}` of Ray's runtime environment")
        folder = given.get("--working-dir") or settings.get("working_dir")
        inner.folder = self.path(folder) if isinstance(folder, str) else self.folder
        return inner

    def _is_script(self, word: str) -> bool:
        if re.fullmatch(PYTHON, name_of(word)) or "/" not in word:
            return False
        return word.endswith(".sh") or bool(re.match(rf"#!.*\b{_SHELLS}\b", self.read(word) or ""))

    def _child(self, words: list[str]) -> Status:
        """Follow `bash FILE`, `bash -c TEXT`, `./FILE` and `sbatch FILE`."""
        is_batch = name_of(words[0]) == "sbatch"
        rest = words[1:] if is_batch or re.fullmatch(_SHELLS, name_of(words[0])) else words
        count = 0
        while rest[count:] and re.match("[-+]", rest[count]):
            takes_value = sbatch.takes_value(rest[count]) if is_batch else re.fullmatch(r"[-+][a-z]*o", rest[count])
            count += 1 + bool(takes_value)
        options, rest, start = rest[:count], rest[count:], self.place
        text: str | None
        if not is_batch and rest and any(re.fullmatch("-[a-z]*c[a-z]*", option) for option in options):
            text, *rest = rest
        elif rest:
            text, start = self.read(rest[0]), Place(self.shown(rest[0]), 1)
        else:
            text = next((word.removeprefix("--wrap=") for word in options if word.startswith("--wrap=")), None)
            text = text or "".join(self.input)
        if text is None or UNKNOWN.match(text):
            return self._skipped(words, f" {start.file}, which cannot be read here" * (start != self.place))
        outer = self._wrapped([word for word in options if "=" in word]) if is_batch else self
        child = replace(outer, scopes=[outer.exported()], functions=dict(self.functions), options=frozenset())
        return child.follow(text, start, rest or ["bash"], sbatch.with_options(text, options) if is_batch else "")

    def follow(self, text: str, start: Place, arguments: list[str], batch: str = "") -> Status:
        """Run a text as a script of its own. `batch` has its #SBATCH lines, if Slurm would start it."""
        self.arguments, self.place, self.batch = arguments, start, batch or self.batch
        for name, value in sbatch.variables(batch, self).items() if batch else ():
            self.scopes[0][name] = Variable({0: value}, "x", start)
        self.folder = self.path(sbatch.options(batch).get("chdir", "."))
        own = {"BASH_SOURCE": arguments[0], "PWD": self.folder, "OPTIND": "1", "BASH_VERSION": "5"}
        own["HOSTNAME"] = self.trace.world.unknown("the node's name")
        self.scopes[0] |= {name: Variable({0: value}, "", start) for name, value in own.items()}
        if ignored := sbatch.ignored(batch):
            self.leave_out(ignored)
        return self.finish(parse(text, start))


def _mounts(text: str) -> tuple[str, ...]:
    """The mounts in a list of SOURCE:TARGET, or the one in type=bind,src=SOURCE,dst=TARGET."""
    source, target = (re.search(rf"\b(?:{keys})=([^,]+)", text) for keys in ("src|source", "dst|destination|target"))
    if source and target:
        return (f"{source[1]}:{target[1]}" + ":ro" * bool(re.search(r",(ro|readonly)\b", text)),)
    return tuple(text.split(","))


def _inner(words: list[str]) -> int:
    """Where the command that a launcher starts begins, or 0. Its options are too many to know, so a name tells."""
    known = rf"{PYTHON}|{_SHELLS}|{_WRAPPERS}|ray|[^=]*\.sh"
    for at in range(1, len(words)):
        after = "".join(words[at + 1 : at + 2])
        is_program = after == "serve" or unknown_in(words[at]) and after == "-m"
        is_value = words[at - 1] in _NAMING_OPTIONS or re.match(r"-|\w+=", words[at])
        if (is_program or re.fullmatch(known, name_of(words[at]))) and not is_value:
            return at
    return 0
