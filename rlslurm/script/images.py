"""The name of a job's image, or the recipe for it."""

import posixpath
import re

from rlslurm.config.schema import Image
from rlslurm.config.settings import Settings
from rlslurm.errors import InputError

_REGISTRY = r"[\w.-]*[.:][\w.:-]*|localhost"
_REFERENCE = re.compile(
    rf"(?:(?P<registry>{_REGISTRY})/)?(?P<name>[a-z0-9][\w./-]*)"
    r"(?P<tag>:\w[\w.-]*)?(?P<digest>@sha256:[0-9a-f]+)?",
    re.ASCII,
)


def _mirror(settings: Settings) -> str:
    given = settings.site.container.mirror
    mirror = re.sub(r"^https?://|/+$", "", given)
    if given and not re.fullmatch(rf"(?:{_REGISTRY})(?:/[\w.-]+)*", mirror, re.ASCII):
        raise InputError(
            f"container.mirror = {given!r} is not a registry",
            f"it comes from {settings.origin('container.mirror')}",
            fix="HOST[:PORT][/PREFIX], with a dot or a port in the host",
        )
    return mirror


def reference(settings: Settings, image: Image, key: str = "") -> str:
    """The reference in Docker's form, with the explicit tag and the site's mirror."""
    if not image.reference:
        return ""
    text = image.reference.removeprefix("docker://").replace("#", "/")
    match = _REFERENCE.fullmatch(text)
    if not match or text.endswith((".sqsh", ".sif", ".tar")) or not re.fullmatch(r"[\w.-]*", image.tag, re.ASCII):
        raise InputError(
            f"{image.reference!r}{f' with tag {image.tag!r}' if image.tag else ''} is not an image reference",
            f"it comes from {settings.origin(key or f'images.{settings.family}.reference')}",
            fix="[REGISTRY/]NAME[:TAG]; a path " + ("ends in .sqsh, .sif or .tar" if key else "goes in `file`"),
        )
    mirror, name = _mirror(settings), match["name"]
    if mirror and match["registry"] in (None, "docker.io") and "/" not in name:
        name = f"library/{name}"
    # A digest makes a tag beside it idle, and not every runtime takes both.
    version = f":{image.tag}" if image.tag else match["digest"] or match["tag"] or ""
    return "/".join(filter(None, (mirror or match["registry"], name))) + version


def recipe(settings: Settings, image: Image) -> list[str]:
    """The repository, the commit, the Dockerfile and its context."""
    if not image.repository:
        return []
    if not re.fullmatch(r"[0-9a-f]{7,64}", image.commit):
        raise InputError(
            f"images.{settings.family}.commit must be a commit's hash, and is {image.commit!r}",
            "a branch or a tag can move, and the cached image would not follow it",
            fix=f"git ls-remote {image.repository} {image.commit or 'HEAD'}",
        )
    for key, path in (("dockerfile", image.dockerfile), ("context", image.context)):
        if posixpath.normpath(path).partition("/")[0] in ("", ".."):
            raise InputError(f"images.{settings.family}.{key} must be a path inside the repository, not {path!r}")
    return [image.repository, image.commit, image.dockerfile, image.context]
