"""Take Pyxis's flags out of an srun command line."""

from dataclasses import dataclass, field

from .errors import PyxisError

SWITCHES = {
    "--container-mount-home": ("mount_home", True),
    "--no-container-mount-home": ("mount_home", False),
    "--container-remap-root": ("remap_root", True),
    "--no-container-remap-root": ("remap_root", False),
    "--container-writable": ("writable", True),
    "--container-readonly": ("writable", False),
    # The double runs no entrypoint.
    "--container-entrypoint": ("entrypoint", True),
    "--no-container-entrypoint": ("entrypoint", False),
    "--container-entrypoint-log": ("entrypoint_log", True),
}
VALUED = {f"--container-{name}": name for name in ("image", "workdir", "save", "mounts", "env")}

# Where the command starts depends on which of srun's own options take the next word.
SHORT_WITH_VALUE = "ABbCcDdeGiJLMmNnopqrSTtWwx"
SHORT_WITH_OPTIONAL_VALUE = "IKk"
LONG_WITHOUT_VALUE = {
    *("--bcast", "--compress", "--contiguous", "--disable-status", "--exact", "--exclusive", "--help", "--hold"),
    *("--immediate", "--kill-on-bad-exit", "--label", "--multi-prog", "--nice", "--no-allocate", "--no-kill"),
    *("--overcommit", "--overlap", "--oversubscribe", "--preserve-env", "--propagate", "--pty", "--quiet"),
    *("--quit-on-interrupt", "--reboot", "--resv-ports", "--send-libs", "--spread-job", "--test-only"),
    *("--unbuffered", "--usage", "--use-min-nodes", "--verbose", "--version", "--whole", "--x11"),
}


@dataclass
class Options:
    """Pyxis's flags. The defaults are enroot's own."""

    image: str = ""
    workdir: str = ""
    save: str = ""
    mounts: list[list[str]] = field(default_factory=list)
    env: list[str] = field(default_factory=list)
    mount_home: bool = False
    remap_root: bool = False
    writable: bool = False
    entrypoint: bool = False
    entrypoint_log: bool = False

    def add(self, flag: str, value: str) -> None:
        name = VALUED[flag]
        if not value:
            raise PyxisError(f"{flag}: argument required")
        # Slurm takes only the last value of a plug-in's option to the node.
        if name == "mounts":
            self.mounts = [parse_mount(entry) for entry in value.split(",")]
        elif name == "env":
            self.env = value.split(",")
        elif getattr(self, name) not in ("", value):
            raise PyxisError(f"{flag} specified multiple times")
        else:
            setattr(self, name, value)


def parse_mount(entry: str) -> list[str]:
    """Give the source, target and flags of SRC[:DST[:FLAGS]]."""
    source, *rest = entry.split(":", 2)
    target, flags = [*(rest or [source]), ""][:2]
    failed = f"could not add mount entry: {source}:{target}"
    if not source or not target:
        raise PyxisError(f"--container-mounts: invalid format: {entry}")
    if source[0] not in "./" and source != "tmpfs":
        raise PyxisError('mount source must be a relative path, an absolute path, "tmpfs" or "umount"', failed)
    if target[0] not in "./":
        raise PyxisError("mount target must be a relative path or an absolute path", failed)
    return [source, target, flags]


def takes_next_word(word: str) -> bool:
    if word.startswith("--"):
        return "=" not in word and word not in LONG_WITHOUT_VALUE
    for position, letter in enumerate(word[1:], 2):
        if letter in SHORT_WITH_OPTIONAL_VALUE:
            return False
        if letter in SHORT_WITH_VALUE:
            return position == len(word)
    return False


def split(argv: list[str]) -> tuple[Options, list[str], list[str]]:
    """Give Pyxis's options, the options left for srun, and the command."""
    options, for_srun, words = Options(), [], list(argv)
    while words and words[0].startswith("-"):
        word = words.pop(0)
        flag, equals, value = word.partition("=")
        if word == "--":
            break
        if word in SWITCHES:
            setattr(options, *SWITCHES[word])
        elif flag in VALUED:
            options.add(flag, value if equals or not words else words.pop(0))
        else:
            for_srun.append(word)
            if words and takes_next_word(word):
                for_srun.append(words.pop(0))
    return options, for_srun, words
