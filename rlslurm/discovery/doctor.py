"""Probe a site's nodes with the allocation that its jobs ask for."""

import importlib.util
import re
import shlex
from pathlib import Path

import msgspec

from rlslurm.config import secrets
from rlslurm.config.schema import Job, Site
from rlslurm.config.settings import Request, Settings, load_site
from rlslurm.discovery import axes, claims, findings, survey
from rlslurm.discovery.findings import Outcome
from rlslurm.discovery.survey import ProbeRequest, Report
from rlslurm.errors import InputError
from rlslurm.remote import hosts, paths
from rlslurm.runs import places
from rlslurm.script.directives import directives

# Anyone can run Docker's client. Only its daemon knows whether this user may use it.
_VERSION = {"docker": ["version", "--format", "{{.Server.Version}}"], "enroot": ["version"]}
_FOR_RUNS = ("--output", "--open-mode", "--comment", "--signal", "--requeue", "--time-min")
# srun refuses several of sbatch's options, so it gets only those that choose the nodes.
_FOR_SRUN = re.compile(
    r"--(job-name|nodes|time|partition|account|qos|constraint|ntasks-per-node|gpus-per-node|gres|cpus-per-task|mem"
    r"|exclusive|reservation|nodelist|exclude|wckey|propagate)(=|$)"
)


def _path(text: str, directory: Path) -> str:
    """A path from the site, as its nodes know it."""
    return paths.split(places.expand(text, directory))[1]


def _question(site: Site, project: Path, markers: dict[str, str]) -> ProbeRequest:
    vendor, container = axes.accelerators()[site.node.accelerator], site.container
    tool = axes.runtimes().get(container.runtime)
    python = f"{_path(container.venv, project)}/bin/python3" if container.venv else "python3"
    return ProbeRequest(
        modules=container.modules,
        commands={"runtime": [tool, *_VERSION.get(tool, ["--version"])] if tool else survey.has_ray(python)}
        | vendor.questions,
        devices={vendor.device_files: vendor.tool} if vendor.device_files else {},
        folders={**markers, "tmp": _path(site.node.tmp, project), "shm": "/dev/shm"},
        urls=[(url, "") for url in (axes.hub_url(site), *(axes.image_urls(site) if tool else []))],
        env={name: str(value) for name, value in site.env.items() if value and name.lower().endswith("_proxy")},
    )


def _options(name: str, site: Site, nodes: int) -> list[str]:
    settings = Settings(Request(name, "rlslurm-doctor"), site, Job(nodes=nodes, time="00:05:00"), {}, {}, {})
    lines = directives(settings, axes.accelerators()[site.node.accelerator].gres)
    words = (word for line in lines for word in shlex.split(line))
    return [word for word in words if word.partition("=")[0] not in _FOR_RUNS]


def examine(name: str, nodes: int, wait: int, project: Path) -> tuple[list[Report], list[Outcome]]:
    site = load_site(name, project)
    for variable, value in site.env.items():  # The probe gets the proxies on its command line.
        secrets.refuse(("env", variable), value, f"site {name}")
    if site.scheduler != "slurm" and nodes > 1:
        raise InputError(f"the scheduler {site.scheduler} has one node, and --nodes asks for {nodes}")
    host, extra = hosts.named(site.host), []
    project = host.directory(site.storage.root, project)
    root = places.expand(site.storage.root, project)
    # A job takes this from the user's shell on its host, unless the site sets it.
    (endpoint,) = host.fields(r'printf "%s\0" "${HF_ENDPOINT:-}"', login=True)
    site = msgspec.structs.replace(site, env={"HF_ENDPOINT": endpoint, **site.env})
    with survey.marker(root) as root_marker, survey.marker(project) as project_marker:
        question = _question(site, project, {"root": root_marker, "project": project_marker})
        if site.scheduler != "slurm":
            reports = survey.on_host(site.host, question)
        else:
            options, folder = _options(name, site, nodes), project_marker or root_marker
            for_srun = list(filter(_FOR_SRUN.match, options))
            # submitit would need this Python on the cluster.
            if site.host or not importlib.util.find_spec("submitit"):
                reports = survey.by_srun(site.host, question, for_srun, wait)
            elif not (folder and (reports := survey.by_submitit(question, options, folder, wait))):
                # submitit needs this folder and this Python on the nodes. The probe can tell which is missing.
                reports = survey.by_srun(site.host, question, for_srun, min(wait, survey.MAX_SRUN_WAIT))
                extra = [Outcome("runtime", "warning", "submitit's job gave no result, so the probe ran through srun")]
    if site.container.runtime == "pyxis" and not claims.has_pyxis(site.host):
        problem = "srun has no --container-image, so Pyxis is not installed"
        extra.append(Outcome("runtime", "error", problem, "container.runtime", "another runtime"))
    return reports, findings.of(site, paths.address(root), reports, extra)
