"""The node side: unpack the image, enter the container, and become the task."""

import fcntl
import json
import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from . import namespace
from .errors import EnrootError, PyxisError
from .options import Options
from .process import become, inherited_environment
from .registry import CONFIG, pull

# Local to the node. libexec/task-exit reads the same layout.
STATE = Path(f"/run/user/{os.getuid()}/pyxis")
HOME = pwd.getpwuid(os.getuid()).pw_dir
START_FAILED = "container start failed with error code: 1"


def unpack(image: str, registry: Path, rootfs: Path) -> None:
    if image[0] not in "./":
        if os.environ["SLURM_STEP_NUM_TASKS"] == "1":
            print(f"pyxis: importing docker image: {image}", file=sys.stderr)
        pull(registry, image, rootfs)
        print(f"pyxis: imported docker image: {image}", file=sys.stderr)
        return
    failed, path = f"failed to create container filesystem for image: {image}", Path(image).resolve()
    if not path.is_file():
        raise EnrootError(failed, f"[ERROR] No such file or directory: {path}")
    argv = ["/usr/bin/unsquashfs", "-no-xattrs", "-d", str(rootfs), str(path)]
    if subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False).returncode:
        shutil.rmtree(rootfs, ignore_errors=True)
        raise EnrootError(failed, f"[ERROR] Invalid image format: {path}")


def as_enroot_reads(path: str) -> str:
    """Pyxis writes a mount into a bash script as echo "...", so that $, ` and " in a path are not plain text."""
    if not set(path) & set('$`"'):
        return path
    echo = subprocess.run(["/bin/bash", "-uc", f'echo "{path}"'], input="", capture_output=True, text=True, check=False)
    if echo.returncode:
        raise EnrootError(START_FAILED, *echo.stderr.splitlines())
    return echo.stdout.removesuffix("\n")


def start(options: Options, rootfs: Path, base: list[str], home: str) -> None:
    for source, _, _ in options.mounts:
        if source.startswith("/") and not os.path.exists(source):
            raise PyxisError(f"--container-mounts: source path does not exist: {source}")
    mounts = [
        *((path, path, "") for path in ("/dev", "/proc")),
        *(("tmpfs", path, "") for path in ("/tmp", "/var/run", "/var/lock")),
        *((path, path, "ro") for path in ("/sys", *base) if os.path.exists(path)),
        *([(HOME, home, "")] if options.mount_home else []),
        *((as_enroot_reads(source), as_enroot_reads(target), flags) for source, target, flags in options.mounts),
    ]
    (rootfs / home.lstrip("/")).mkdir(parents=True, exist_ok=True)
    namespace.create(rootfs, options.remap_root)
    for source, target, flags in mounts:
        try:
            namespace.mount(rootfs, source, target, read_only="ro" in flags.split("+"))
        except OSError as error:
            reason = f"enroot-mount: failed to mount: {source} at {rootfs}{target}: {os.strerror(error.errno or 0)}"
            raise EnrootError(START_FAILED, reason) from error
    if not options.writable:
        namespace.make_read_only(rootfs, recursive=False)


def running_pid(container: Path) -> int | None:
    """Find a task that is still inside the container."""
    for task in container.glob("pid.*"):
        pid = int(task.suffix[1:])
        if os.path.exists(f"/proc/{pid}/root") and os.path.samefile(f"/proc/{pid}/root", container / "rootfs"):
            return pid
    return None


def register_step(step: Path, container: Path, save: str) -> None:
    """Leave what task-exit needs, to save and remove the container after the node's last task."""
    (step / "pending").mkdir(parents=True)
    for task_id in os.environ["SLURM_GTIDS"].split(","):
        (step / "pending" / task_id).touch()
    (step / "rootfs").symlink_to(container / "rootfs")
    if save:
        (step / "save").symlink_to(Path(save).absolute())


def enter(options: Options, registry: Path) -> dict[str, str]:
    """Move this process into its container, and give the task's environment."""
    step = STATE / "step.{SLURM_JOB_ID}.{SLURM_STEP_ID}".format_map(os.environ)
    name = options.name.partition(":")[0]
    container = STATE / f"named.{name}" if name else step / "container"
    rootfs = container / "rootfs"
    if not step.exists():
        register_step(step, container, options.save)
    if not rootfs.exists():
        if not options.image:
            raise PyxisError(
                f'error: a container with name "pyxis_{name}" does not exist, and --container-image is not set'
            )
        container.mkdir(exist_ok=True)
        unpack(options.image, registry, rootfs)

    config = json.loads((rootfs / CONFIG).read_text())
    home = "/root" if options.remap_root else HOME
    if pid := running_pid(container):
        if name and options.mounts:
            print("pyxis: ignoring --container-mounts when attaching to a running container", file=sys.stderr)
        namespace.join(pid)
    else:
        start(options, rootfs, config["base"], home)
    (container / f"pid.{os.getpid()}").touch()
    (step / "started").touch()

    host = inherited_environment()
    named = {key: host[key] for key in options.env if key in host}
    passed = {key: value for key, value in host.items() if key not in ("LANG", "LANGUAGE", "LC_ALL")}
    workdir = options.workdir or config["workdir"]
    os.chroot(rootfs)
    try:
        os.chdir(Path("/", workdir))
    except OSError as error:
        raise PyxisError(f"couldn't chdir to {workdir}: {error.strerror}") from error
    return {**passed, "HOME": home, "PWD": os.getcwd(), **config["env"], **named}


def main() -> NoReturn:
    options, registry, *command = sys.argv[1:]
    STATE.mkdir(exist_ok=True)
    try:
        with (STATE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            env = enter(Options(**json.loads(options)), Path(registry))
    except PyxisError as error:
        lines = [
            *(f"pyxis: {line}" for line in (*error.args, "couldn't start container")),
            "spank: required plugin spank_pyxis.so: task_init() failed with rc=-1",
            "Failed to invoke spank plugin stack",
        ]
        sys.exit("\n".join(f"slurmstepd: error: {line}" for line in lines))
    try:
        become(command, env)
    except OSError as error:
        print(f"slurmstepd: error: execve(): {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(error.errno)
