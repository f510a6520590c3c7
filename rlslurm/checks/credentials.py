"""Whether the logins that a job needs are there. No value is ever shown or sent."""

import netrc
import os
from collections.abc import Iterator
from pathlib import Path

from rlslurm.finding import Finding
from rlslurm.remote import transport
from rlslurm.runs.inputs import Inputs
from rlslurm.script import parts
from rlslurm.script.plan import Plan

# Families on the Hugging Face hub that ask each user to accept a licence.
_GATED = ("meta-llama/", "google/gemma")


def _has_wandb_key() -> bool:
    host = os.environ.get("WANDB_BASE_URL", "api.wandb.ai").rpartition("://")[2].partition("/")[0]
    try:
        saved = host in netrc.netrc(os.environ.get("NETRC") or os.path.expanduser("~/.netrc")).hosts
    except (OSError, ValueError, netrc.NetrcParseError):
        saved = False
    return saved or bool(os.environ.get("WANDB_API_KEY"))


def hub_home() -> Path:
    return Path(os.environ.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface"))


def _has_hub_token() -> bool:
    return bool(os.environ.get("HF_TOKEN")) or os.path.isfile(os.environ.get("HF_TOKEN_PATH") or hub_home() / "token")


def _available(plan: Plan) -> set[str]:
    """The names of the secrets that the job will have: from this shell, or saved on the site's host."""
    saved = {"HF_TOKEN": _has_hub_token, "WANDB_API_KEY": _has_wandb_key}
    names = {*saved, *plan.settings.job.secrets}
    found = {name for name in names if os.environ.get(name)}
    if not (host := plan.settings.site.host):
        return found | {name for name, has in saved.items() if has()}
    ask = r'share() { :; }; JOB_SECRETS=("$@"); credentials::load; printf "%s\0" "${PASSED[@]}"'
    env = {name: os.environ[name] for name in ("WANDB_BASE_URL",) if name in os.environ}
    code = f"{parts.load('shell/credentials').text}\n{ask}"
    return found | set(transport.fields(host, code, *names, env=env, login=True))


def _wandb(plan: Plan, available: set[str]) -> Iterator[Finding]:
    mode = plan.settings.env.get("WANDB_MODE") or os.environ.get("WANDB_MODE")
    if mode not in (None, "", "online"):
        return
    if "WANDB_API_KEY" not in available:
        problem = (
            "WANDB_MODE is online, and there is no W&B key" if mode else "there is no W&B key, so W&B logs offline"
        )
        fix = "`wandb login`, or export WANDB_API_KEY, or --set wandb=false"
        yield Finding("error" if mode else "warning", "credentials", problem, fix=fix, cause="wandb-no-key")
    elif mode and not plan.settings.site.hub.reachable:
        problem = "WANDB_MODE is online, and this site's nodes have no route out (hub.reachable)"
        yield Finding("warning", "credentials", problem, fix="WANDB_MODE=offline", cause="wandb-unreachable")


def check(plan: Plan, inputs: Inputs) -> Iterator[Finding]:
    settings, available = plan.settings, _available(plan)
    if plan.variables.get("JOB_WANDB"):
        yield from _wandb(plan, available)
    for name in settings.job.secrets:
        if name not in available:
            where = f"`secrets` in {settings.origin('secrets')} names it"
            yield Finding("warning", "credentials", f"{name} is not set", (where,), f"export {name} before you submit")
    download = inputs.model in inputs.missing and settings.site.hub.models == "huggingface"
    if download and plan.work.model.startswith(_GATED) and "HF_TOKEN" not in available:
        problem = f"{plan.work.model} is of a gated family, and there is no Hugging Face token"
        fix = "accept its licence on the hub, then `hf auth login` or export HF_TOKEN"
        yield Finding("warning", "credentials", problem, fix=fix, cause="hub-gated")
