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

from . import environ, image, namespace
from .errors import EnrootError, PyxisError
from .options import Options
from .process import become, inherited_environment

# Local to the node. libexec/task-exit reads the same layout.
STATE = Path(f"/run/user/{os.getuid()}/pyxis")
DATA = Path(f"/tmp/enroot-data-{os.getuid()}")
USER = pwd.getpwuid(os.getuid())
START_FAILED = environ.START_FAILED.format(1)


def unpack(name: str, rootfs: Path) -> None:
    if name[0] in "./":
        image.unsquash(name, rootfs)
        return
    if os.environ["SLURM_STEP_NUM_TASKS"] == "1":
        print(f"pyxis: importing docker image: {name}", file=sys.stderr)
    image.pull(name, rootfs)
    print(f"pyxis: imported docker image: {name}", file=sys.stderr)


def as_enroot_reads(path: str) -> str:
    """Pyxis writes a mount into a bash script as echo "...", so that $, ` and " in a path are not plain text."""
    if not set(path) & set('$`"'):
        return path
    echo = subprocess.run(["/bin/bash", "-uc", f'echo "{path}"'], input="", capture_output=True, text=True, check=False)
    if echo.returncode:
        raise EnrootError(START_FAILED, *echo.stderr.splitlines())
    return echo.stdout.removesuffix("\n")


def users_mounts(options: Options) -> list[tuple[str, str, str]]:
    """Each mount becomes a line of words, and enroot knows no way to quote a space."""
    lines = (f"{as_enroot_reads(source)} {as_enroot_reads(target)}" for source, target, _ in options.mounts)
    return [(*line.split()[:2], mount[2]) for line, mount in zip(lines, options.mounts, strict=True)]


def start(options: Options, rootfs: Path) -> None:
    sites = [line.split()[0] for line in (environ.CONFIG / "mounts.d/90-host.fstab").read_text().splitlines()]
    home = "/root" if options.remap_root else USER.pw_dir
    mounts = [
        *((path, path, "") for path in ("/dev", "/proc")),
        *(("tmpfs", path, "") for path in ("/tmp", "/var/run", "/var/lock")),
        *((path, path, "ro") for path in ("/sys", "/etc/hosts", "/etc/resolv.conf", *sites)),
        *([(USER.pw_dir, home, "")] if options.mount_home else []),
        *users_mounts(options),
    ]
    (rootfs / USER.pw_dir.lstrip("/")).mkdir(parents=True, exist_ok=True)
    with (rootfs / "etc/passwd").open("a") as passwd:
        print("root:x:0:0:root:/root:/bin/bash", ":".join(map(str, USER)), sep="\n", file=passwd)
    namespace.create(rootfs, options.remap_root)
    for source, target, flags in mounts:
        try:
            namespace.mount(rootfs, source, target, read_only="ro" in flags.split("+"))
        except OSError as error:
            reason = f"enroot-mount: failed to mount: {source} at {rootfs}{target}: {os.strerror(error.errno or 0)}"
            raise EnrootError(START_FAILED, reason) from error
    if not options.writable:
        namespace.make_read_only(rootfs, recursive=False)


def running_pid(step: Path) -> int | None:
    """Find a task that is still inside the container."""
    for task in step.glob("pid.*"):
        pid = int(task.suffix[1:])
        if os.path.exists(f"/proc/{pid}/root") and os.path.samefile(f"/proc/{pid}/root", step / "rootfs"):
            return pid
    return None


def register_step(step: Path, rootfs: Path, save: str) -> None:
    """Leave what task-exit needs, to save and remove the container after the node's last task."""
    (step / "pending").mkdir(parents=True)
    for task_id in os.environ["SLURM_GTIDS"].split(","):
        (step / "pending" / task_id).touch()
    (step / "rootfs").symlink_to(rootfs)
    if save:
        (step / "save").symlink_to(Path(save).absolute())


def create(options: Options, rootfs: Path) -> None:
    """A container is named after its job and step, and outlives a step that is killed as it ends."""
    if rootfs.exists() and not os.environ.get("ENROOT_FORCE_OVERRIDE"):
        raise EnrootError("failed to create container filesystem", f"[ERROR] File already exists: {rootfs}")
    shutil.rmtree(rootfs, ignore_errors=True)
    rootfs.parent.mkdir(exist_ok=True)
    unpack(options.image, rootfs)


def enter(options: Options) -> dict[str, str]:
    """Move this process into its container, and give the task's environment."""
    name = "{SLURM_JOB_ID}.{SLURM_STEP_ID}".format_map(os.environ)
    step, rootfs = STATE / f"step.{name}.{os.environ.get('SLURM_RESTART_COUNT', 0)}", DATA / f"pyxis_{name}"
    if not step.exists():
        register_step(step, rootfs, options.save)
        create(options, rootfs)

    job = inherited_environment()
    enroot = environ.enroots_own(job)
    variables = environ.from_file(rootfs, options.env, enroot)
    environ.add_driver(variables, enroot)
    pid = running_pid(step)
    (step / f"pid.{os.getpid()}").touch()
    steps = os.open(step, os.O_PATH)  # Pyxis saves only a container that has started.
    if pid:
        namespace.join(pid)
    else:
        start(options, rootfs)
        namespace.switch_root(rootfs)
    variables = environ.after_shell(variables, enroot, USER)
    workdir = options.workdir or variables["PWD"]
    try:
        os.chdir(workdir)
    except OSError as error:
        raise PyxisError(f"couldn't chdir to {workdir}: {error.strerror}") from error
    os.close(os.open("started", os.O_CREAT, dir_fd=steps))
    return environ.merged(job, variables, options.env)


def main() -> NoReturn:
    options, *command = sys.argv[1:]
    STATE.mkdir(exist_ok=True)
    try:
        with (STATE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            env = enter(Options(**json.loads(options)))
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
