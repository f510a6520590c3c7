"""The plan for SkyRL: the settings of the server's back end, and the client's command."""

import json
import re

from rlslurm.config.overrides import Override
from rlslurm.config.settings import Settings
from rlslurm.config.table import Scalar
from rlslurm.errors import InputError
from rlslurm.workloads.base import Work
from rlslurm.workloads.skyrl.layout import layout
from rlslurm.workloads.skyrl.table import Skyrl

EXAMPLES = {"hello": "examples/train/amd/tinker_hello_world.py", "grpo": "examples/train/amd/grpo_client.py"}
SMOKE_OPTIONS = {"max-train-steps": 1, "num-prompts": 2, "group-size": 2, "max-tokens": 64}
SMOKE_ROWS = {"max_train_rows": 32, "max_test_rows": 8}
# The script gives these to SkyRL's clients. The last would rewrite the cached data under other jobs.
_OWN_OPTIONS = ("base-url", "base-model", "data-dir", "output-dir", "reprepare-data")


def _backend_config(settings: Settings) -> list[Override]:
    """The server's flat keys, each with its value as JSON."""
    job, given = settings.job, [item for item in settings.overrides.values() if item.prefix != "~"]
    derived = {} if settings.table(Skyrl).jax else layout(settings)
    if settings.table(Skyrl).jax:
        if stray := next((item for item in given if "." in item.key), None):
            raise InputError(
                f"the JAX back end has no {stray.key}",
                f"it comes from {stray.origin}",
                fix=f"remove it, or add the override '~{stray.key}'",
            )
        if settings.ray_nodes > 1 and not any(item.key == "use_ray" and item.value is True for item in given):
            raise InputError(f"the JAX back end would use one of the job's {settings.ray_nodes} nodes", fix="--nodes 1")
    elif job.backend == "megatron":
        # A warm runtime would hold every client to the LoRA rank of the readiness check.
        derived["keep_runtime_warm_on_last_unload"] = False
    config = {key: Override(key, json.dumps(value)) for key, value in derived.items()}
    config |= {item.key: Override(item.key, json.dumps(item.whole_value), item.origin) for item in given}
    return list(config.values())


def _options(settings: Settings) -> dict[str, Scalar]:
    skyrl = settings.table(Skyrl)
    for name in skyrl.options:
        where = f"it comes from {settings.origin(f'skyrl.options.{name}')}"
        if not re.fullmatch(r"\w[\w-]*", name):
            raise InputError(f"{name!r} in skyrl.options is not a flag's name", where, fix="max-tokens = 256")
        if skyrl.client in EXAMPLES and name in _OWN_OPTIONS:
            raise InputError(f"the script decides the client's --{name}", where, fix="the job's model and [data]")
    if not (settings.request.smoke and skyrl.client == "grpo"):
        return skyrl.options
    typed = {
        name: value for name, value in skyrl.options.items() if settings.origin(f"skyrl.options.{name}") == "--set"
    }
    return {**skyrl.options, **SMOKE_OPTIONS, **typed}


def _check(settings: Settings) -> None:
    job, name, client = settings.job, settings.job_name, settings.table(Skyrl).client
    if not job.model:
        raise InputError(f"job {name} names no model", fix='model = "Qwen/Qwen3-4B-Instruct-2507"')
    if client == "grpo" and not job.data.source:
        raise InputError(f"job {name} names no data", fix='[data] source = "openai/gsm8k"')
    if client == "command" and not job.command:
        raise InputError(
            f"job {name} has no client", fix='command = ["python3", "client.py"], or skyrl.client = "none" to serve'
        )
    if client == "none" and (job.command or settings.table(Skyrl).options):
        raise InputError(
            f'job {name} has a command or skyrl.options, but skyrl.client is "none"', fix='skyrl.client = "command"'
        )
    if client in EXAMPLES and not (job.command or settings.software.source):
        table = settings.software_table
        raise InputError(
            f"site {settings.site_name} does not say where SkyRL's checkout is, which has the {client} client",
            fix=f'add to the site: [{table}.skyrl] source = "/workspace/SkyRL"',
        )


def plan(settings: Settings) -> Work:
    _check(settings)
    job, skyrl, options = settings.job, settings.table(Skyrl), _options(settings)
    flags = [
        f"--{name}" + ("" if value is True else f"={value}") for name, value in options.items() if value is not False
    ]
    smoke, steps = settings.request.smoke, options.get("max-train-steps")
    return Work(
        # A server's smoke run ends as soon as it is ready.
        command=["true"] if smoke and skyrl.client == "none" else job.command + flags,
        overrides=_backend_config(settings),
        reports_steps=skyrl.client in EXAMPLES,
        model=job.model,
        data=job.data.source,
        data_recipe={"layout": "skyrl", **(SMOKE_ROWS if smoke else {})},
        total_steps=steps if type(steps) is int else None,
        variables={
            "SKYRL_CLIENT": skyrl.client,
            "SKYRL_EXAMPLE": "" if job.command else EXAMPLES.get(skyrl.client, ""),
            "SKYRL_BACKEND": "jax" if skyrl.jax else job.backend,
            "SKYRL_LISTEN": skyrl.listen,
            "SKYRL_TIMEOUT": skyrl.timeout,
        },
    )


def seed_keys(settings: Settings) -> list[str]:
    """The GRPO client has a flag for it. The hello client's seeds are fixed."""
    return ["skyrl.options.seed"] if settings.table(Skyrl).client == "grpo" else []
