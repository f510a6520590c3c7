"""A report from a healthy node with eight NVIDIA GPUs, for tests to vary."""

from rlslurm.discovery.survey import Folder, Report

NVIDIA, AMD, ASCEND = "/dev/nvidia[0-9]*", "/dev/kfd", "/dev/davinci[0-9]*"
LARGE = Folder(True, True, "lustre", 1 << 40)


def gpus(count, usable=True):
    return {f"/dev/nvidia{number}": usable for number in range(count)}


def report(**changes):
    healthy = {
        "node": "g1",
        "host": "g1.cluster.invalid",
        "cpus": 256,
        "megabytes": 2_000_000,
        "module_error": "",
        "tools": [],
        "commands": {"runtime": (True, "1.0"), "ray": (True, "Ray 2.61.0")},
        "devices": {NVIDIA: gpus(8)},
        "folders": dict.fromkeys((".", "root", "project", "tmp", "shm"), LARGE),
        "interfaces": {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eno1": "10.0.0.1", "ib0": "10.1.0.1"},
        "address": "10.1.0.1",
        "fabric": ["mlx5_0"],
        "limits": {"files": (1024, 131072), "processes": (-1, -1), "memlock": (-1, -1)},
        "urls": {},
    }
    return Report(**healthy | changes)
