"""A double for Pyxis 0.21 and enroot 4.0: an `srun` that takes --container-* and runs tasks in real namespaces."""

from pathlib import Path

BIN = Path(__file__).resolve().parent / "bin"


def environment(cluster, path=None):
    """The variables that give a user Pyxis: the double, unless the cluster has the real one."""
    path = path or cluster.path
    return {"PATH": path if (cluster.dir / "etc/plugstack.conf").exists() else f"{BIN}:{path}"}
