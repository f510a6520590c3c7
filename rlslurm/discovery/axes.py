"""How to recognise each accelerator and runtime, from the facts in its shell file, and what a site downloads from."""

import os
import re
from dataclasses import dataclass

from rlslurm import assets
from rlslurm.config.schema import Site
from rlslurm.script import parts

_HUBS = {"huggingface": "https://huggingface.co", "modelscope": "https://www.modelscope.cn"}
_DOCKER_HUB = "registry-1.docker.io"


@dataclass(frozen=True)
class Accelerator:
    name: str
    gres: str
    tool: str
    device_files: str
    site: str
    gres_types: str
    """A pattern for the names that sites give this vendor's devices."""
    driver: str = ""
    """A command that prints the driver's version and a device's compute capability."""

    @property
    def questions(self) -> dict[str, list[str]]:
        """The probe's commands for what an image's preset needs."""
        return {f"driver {self.name}": self.driver.split(), "machine": ["uname", "-m"]} if self.driver else {}

    def answers(self, commands: dict[str, tuple[bool, str]]) -> tuple[str, str, str]:
        """The driver, the compute capability and the machine in a report. Each is "" if it is not known."""
        answered = {name: text for name, (done, text) in commands.items() if done}
        said, machine = answered.get(f"driver {self.name}", ""), answered.get("machine", "")
        found = re.fullmatch(r"(\d[\d.]*), *(\d+\.\d+)?.*", said)
        return (found[1], found[2] or "", machine) if found else ("", "", machine)


def _fact(part: str, key: str) -> str:
    return " ".join(parts.load(part).facts.get(key, []))


def accelerators() -> dict[str, Accelerator]:
    keys = ("gres", "tool", "device_files", "site", "gres_types", "driver")
    return {
        name: Accelerator(name, *(_fact(f"accelerators/{name}", key) for key in keys))
        for name in assets.axis("accelerators")
    }


def runtimes() -> dict[str, str]:
    """The tool of each container runtime. Those made for clusters come first, and the one that needs a daemon last."""
    order = {"pyxis": -2, "apptainer": -1, "docker": 1}
    names = sorted(assets.axis("runtimes"), key=lambda name: order.get(name, 0))
    return {name: tool for name in names if (tool := _fact(f"runtimes/{name}", "tool"))}


def hub_url(site: Site) -> str:
    """The address of the model hub, as a job finds it."""
    variable = site.env.get("HF_ENDPOINT", os.environ.get("HF_ENDPOINT")) if site.hub.models == "huggingface" else ""
    return site.hub.endpoint or str(variable or _HUBS[site.hub.models])


def image_urls(site: Site) -> list[str]:
    """The registries and repositories that the site's images come from."""
    urls = []
    for image in site.images.values():
        if image.reference and (mirror := re.match(r"(https?://)?([^/]+)", site.container.mirror)):
            urls.append(f"{mirror[1] or 'https://'}{mirror[2]}/v2/")
        elif image.reference:
            named = re.match(r"([^/#]*[.:][^/#]*|localhost)[/#]", image.reference.removeprefix("docker://"))
            urls.append(f"https://{named[1] if named and named[1] != 'docker.io' else _DOCKER_HUB}/v2/")
        elif origin := re.match(r"(https?://)(?:[^/@]*@)?([^/]+)", image.repository):
            urls.append(origin[1] + origin[2])
    return sorted(set(urls))
