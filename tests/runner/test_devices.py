"""The device check, from each vendor's tool to the verdict, on captured outputs and a fake torch."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from ray._private import ray_constants

from rlslurm.runner.agent import device_fault
from rlslurm.script.runner import Runner
from tests.runner import step
from tests.support import ROOT, shared, write

FAKES = ROOT / "tests/cluster/doubles/devices"
H200 = {"backend": "cuda", "count": 2, "name": "NVIDIA H200"}
UNFIT = "unfit the device check failed:"
MI300X = ["device AMD GPU 0x74a1"]
# In the layouts that users have posted: a fifth column, and a table with a column for each field.
NPU_NEWER = """
| NPU ID | Name | Health | Power(W) |
| 3      | Ascend950PR | Critical | 200.1 |
| NPU ID | Process id | Process name | Process memory(MB) | Process id in container |
| 3      | 4100       | worker       | 117                | 12                      |
"""
ROCM_PIDS = """
PID   \tPROCESS NAME\tGPU(s)\tVRAM USED\tSDMA USED\tCU OCCUPANCY\t
4100  \tidle        \t0     \t0        \t0        \t0           \t
4200  \ttrainer     \t2     \t8192     \t0        \t4           \t
"""


def tool(name, answers):
    """A vendor's tool that prints a file for each list of arguments, and refuses any other."""
    cases = "".join(f"{shlex.quote(words)}) cat {shlex.quote(str(file))} ;;\n" for words, file in answers.items())
    write(f"bin/{name}", f'#!/bin/sh\ncase "$*" in\n{cases}*) exit 2 ;;\nesac', 0o755)


def shell(accelerator, command, torch=None, workload="ray", **variables):
    """Run the script's own functions. Python has the fake torch, or none. A fault is given as the agent reports it."""
    write("bin/python3", f'#!/bin/sh\nexec {sys.executable} {"" if torch else "-S"} "$@"', 0o755)
    script = f"set -euo pipefail\njob() {{ :; }}\n{Runner(workload, 'local', 'none', accelerator).text()}\n"
    env = {"PATH": f"{Path.cwd()}/bin:/usr/bin:/bin"}
    env |= {"PYTHONPATH": FAKES, "FAKE_DEVICES": json.dumps(torch)} if torch else {}
    own = {name: variables.pop(name) for name in list(variables) if name.startswith(("SITE", "JOB", "IMAGE", "RUN"))}
    done = step.run(script, f"ln -sfn $STEP_DIR last; {command}", env | variables, **{"SITE_DEVICES": 2} | own)
    if done.returncode and command == "accelerator::check":
        done.stdout = " ".join(device_fault(done.returncode, Path("last"))) + "\n"
    return done


def listing(accelerator):
    return shell(accelerator, "devices::list").stdout.splitlines()


@pytest.mark.parametrize(
    ("sample", "wanted"),
    [
        ("910b1-ids-5-7", [*["device 910B1"] * 2, "process 2865645 VLLMEngineCor 56131 MB"]),
        ("910b2c-busy", [*["device 910B2C"] * 2, "process 124528 python3.8 17400 MB"]),
        ("a3-busy", [*["device Ascend910"] * 4, "process 990711 python 7746 MB"]),
        ("310b4-alarm", ["device 310B4", "health NPU 0 reports Alarm"]),
    ],
)
def test_npu_smi_is_read(sample, wanted):
    tool("npu-smi", {"info": shared(f"samples/devices/npu-smi-{sample}.txt")})
    assert listing("ascend") == wanted


def test_npu_smis_newer_tables_are_read():
    tool("npu-smi", {"info": write("newer", NPU_NEWER)})
    assert listing("ascend") == ["device Ascend950PR", "health NPU 3 reports Critical", "process 4100 worker 117 MB"]


def test_amd_smi_is_read_and_a_process_on_two_gpus_is_reported_once():
    tool("amd-smi", {"": shared("samples/devices/amd-smi-rx9070xt.txt")})
    done = shell("rocm", "accelerator::check")
    assert done.stderr.splitlines() == [
        "devices on n1: warning: another process holds a device: 5300 N/A 0.0 B",
        "devices on n1: 2 x AMD Radeon RX 9070 XT; no kernel was run, as python3 has no torch",
    ]


@pytest.mark.parametrize(("sample", "wanted"), [("idle", MI300X * 2), ("partition-na", [*MI300X, "device AMD GPU"])])
def test_rocm_smi_is_read_where_amd_smi_has_no_table(sample, wanted):
    tool("amd-smi", {"": write("usage", "usage: amd-smi [-h]  ...")})
    table = shared(f"samples/devices/rocm-smi-mi300x-{sample}.txt")
    tool("rocm-smi", {"": table, "--showpids": write("pids", ROCM_PIDS)})
    assert listing("rocm") == [*wanted, "process 4200 trainer 8192 bytes"]


def test_nvidia_smi_is_read():
    folder, apps = shared("samples/devices"), "--query-compute-apps=pid,process_name,used_gpu_memory --format=csv"
    tool("nvidia-smi", {"-L": folder / "nvidia-smi-h200-list.txt", apps: folder / "nvidia-smi-h200-compute-apps.csv"})
    assert listing("nvidia") == [
        "device NVIDIA H200",
        "process 10291 /root/tools/memhog 2566 MiB",
        "process 10293 /root/tools/memhog 1542 MiB",
        "process 10309 ./gpu_burn 28234 MiB",
    ]
    assert "found 1 of 2 devices" in shell("nvidia", "accelerator::check").stdout


@pytest.mark.parametrize(
    ("accelerator", "name"), [("nvidia", "nvidia-smi"), ("rocm", "rocm-smi"), ("ascend", "npu-smi")]
)
def test_a_tool_that_fails_lists_nothing(accelerator, name):
    write(f"bin/{name}", "#!/bin/sh\necho 'Failed to initialize: driver not loaded'; exit 9", 0o755)
    assert listing(accelerator) == []


def test_a_tool_that_hangs_is_not_waited_for():
    write("bin/nvidia-smi", "#!/bin/sh\nwhile [ ! -e done ]; do sleep 0.1; done", 0o755)
    write("bin/timeout", '#!/bin/sh\n[ "$1" != 20 ] || { shift; set -- 0.2 "$@"; }\nexec /usr/bin/timeout "$@"', 0o755)
    try:
        done = shell("nvidia", "accelerator::check", H200)
    finally:
        write("done", "")
    assert done.returncode == 0 and "warning: the vendor's tool gave no answer in 20 s" in done.stderr


def test_torch_has_the_last_word_and_versions_are_told():
    done = shell("nvidia", "accelerator::check", H200 | {"count": 8})
    assert (done.returncode, done.stdout) == (0, "")
    assert "devices on n1: 2 x NVIDIA H200; each ran a kernel; torch 2." in done.stderr and ", ray 2." in done.stderr


@pytest.mark.parametrize(
    ("accelerator", "torch", "verdict"),
    [
        ("nvidia", {"count": 1}, "suspect found 1 of 2 devices (node.devices)"),
        ("nvidia", {"miscounts": "cuda:1"}, f"{UNFIT} device 1: it computed 2048.0 in place of 512"),
        (
            "nvidia",
            {"raises": "cuda:0"},
            f"{UNFIT} device 0: uncorrectable ECC error encountered Compile with more checks",
        ),
        ("nvidia", {"working": 1}, f"{UNFIT} device 1: AssertionError: Invalid device id"),
        ("nvidia", {"count": 0}, "doubt found 0 of 2 devices (node.devices)"),
        (
            "ascend",
            {},
            "lost the image's torch does not load: "
            "ImportError: libhccl.so: cannot open shared object file: No such file or directory",
        ),
        (
            "rocm",
            {"properties": {"gcnArchName": "gfx90a:sramecc+:xnack-"}},
            "doubt device 0: it is a gfx90a, and the site's node.architecture is gfx942;gfx950",
        ),
    ],
)
def test_a_fault_is_one_line_that_says_whose_it_is(accelerator, torch, verdict):
    done = shell(accelerator, "accelerator::check", H200 | torch, SITE_ARCHITECTURE="gfx942;gfx950")
    assert (done.returncode, done.stdout) == (3, f"{verdict}\n")


@pytest.mark.parametrize(
    ("torch", "verdict"),
    [
        ("import os; os.abort()", "doubt it hung or crashed, with status 134"),
        ("import time; time.sleep(60)", "doubt it hung or crashed, with status 124"),
        ("import time\nclass cuda: device_count = lambda: time.sleep(60)", "doubt the driver gave no answer"),
    ],
)
def test_a_hang_or_a_crash_alone_does_not_blame_the_node(torch, verdict):
    write("bin/timeout", '#!/bin/sh\n[ "$1" != 180 ] || { shift; set -- 4 "$@"; }\nexec /usr/bin/timeout "$@"', 0o755)
    done = shell("nvidia", "accelerator::check", H200, PYTHONPATH=write("image/torch.py", torch).parent)
    assert done.stdout == f"{verdict}\n"


def test_real_torch_finds_no_device_that_is_hidden():
    done = shell("nvidia", "accelerator::check", H200, PYTHONPATH="", CUDA_VISIBLE_DEVICES="")
    assert done.stdout == "doubt found 0 of 2 devices (node.devices)\n"


def test_a_site_can_turn_the_check_off():
    done = shell("nvidia", "accelerator::check", H200 | {"count": 0}, SITE_CHECK_DEVICES="false")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_an_architecture_is_not_held_against_the_name_that_cuda_gives_in_its_place():
    assert shell("nvidia", "accelerator::check", H200, SITE_ARCHITECTURE="gfx942").returncode == 0


def lists(given):
    return {f"{name}_VISIBLE_DEVICES": value for name, value in given.items()}


def test_the_fake_torch_reads_lists_of_devices_as_the_real_one_does():
    cases = [
        {},
        {"CUDA": "2,3"},
        {"HIP": "4", "CUDA": "1,2"},
        {"ROCR": "4,5"},
        {"ROCR": "4,5", "HIP": "1"},
        {"HIP": ""},
    ]
    each = "[(os.environ.clear(), os.environ.update(case), print({})) for case in json.loads(sys.argv[1])]"
    real = "torch.version.hip = '7'; " + each.format("min(8, len(torch.cuda._parse_visible_devices()))")
    fake = {
        "PYTHONPATH": FAKES,
        "FAKE_DEVICES": json.dumps(H200 | {"count": 8, "properties": {"gcnArchName": "gfx942"}}),
    }
    for code, env in (real, {}), (each.format("torch.cuda.device_count()"), fake):
        argv = [sys.executable, "-Bc", f"import json, os, sys, torch; {code}", json.dumps(list(map(lists, cases)))]
        assert subprocess.check_output(argv, env=env, text=True).split() == ["8", "2", "1", "2", "1", "0"]


def reach(count):
    """A node with two CPUs and eight AMD GPUs, of which the step's cgroup allows this many."""
    ids = " ".join(map(str, [0, 0, *range(5001, 5001 + count)]))
    answer = f"printf '%s\\n' {ids}; exit {int(count < 8)}"
    write("bin/cat", f'#!/bin/sh\ncase $1 in /sys/class/kfd/*) {answer} ;; esac\nexec /bin/cat "$@"', 0o755)


@pytest.mark.parametrize(
    ("accelerator", "in_reach", "given", "left"),
    [
        ("rocm", 8, {"ROCR": "4,5", "CUDA": "4,5"}, {"HIP": "4,5"}),
        ("rocm", 8, {"ROCR": "4,5", "HIP": "0,1,2,3,4,5,6,7"}, {"HIP": "4,5"}),
        ("rocm", 8, {"CUDA": "2"}, {"HIP": "2"}),
        ("rocm", 8, {"ROCR": "0,1"}, {"HIP": "0,1"}),
        ("rocm", 0, {"ROCR": "0,1"}, {"HIP": "0,1"}),
        ("rocm", 2, {"ROCR": "0,1", "CUDA": "0,1"}, {}),
        ("rocm", 8, {"ROCR": "0,1,2,3,4,5,6,7"}, {}),
        ("rocm", 8, {}, {}),
        ("nvidia", 0, {"ROCR": "4,5", "CUDA": "4,5"}, {"CUDA": "4,5"}),
    ],
)
def test_one_list_of_visible_devices_is_left_or_none_if_it_would_hide_nothing(accelerator, in_reach, given, left):
    reach(in_reach)
    lines = shell(accelerator, "accelerator::activate; env", **lists(given)).stdout.splitlines()
    assert dict(line.split("_VISIBLE_DEVICES=") for line in lines if "_VISIBLE_" in line) == left


def activate(workload, gpus, arguments="", **variables):
    """Begin a step of this workload on these GPUs of an AMD node, and print its environment."""
    reach(8)
    command = "accelerator::activate; program runner.tasks enter env"
    return shell("rocm", command, H200, workload, ROCR_VISIBLE_DEVICES=gpus, RUN_ARGS=arguments.split(), **variables)


@pytest.mark.parametrize(("workload", "chooses"), [("verl", True), ("skyrl", True), ("ray", False)])
def test_only_trainers_that_choose_by_rays_ids_have_the_list_dropped_in_their_actors(workload, chooses):
    hook = f"{ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR}=rocm_worker.drop_list"
    assert (hook in activate(workload, "3,4").stdout.splitlines()) == chooses
    assert hook not in activate(workload, "0,1,2,3,4,5,6,7").stdout.splitlines()


@pytest.mark.parametrize(
    ("devices", "placement", "arguments", "refused"),
    [
        ("2", "all", "", True),
        ("8", "all", "", False),
        ("2", "3-4", "", False),
        ("2", "all", "+cluster.component_placement.actor=3", False),
    ],
)
def test_rlinf_is_refused_where_it_would_take_gpus_that_are_not_the_jobs(devices, placement, arguments, refused):
    write("config.yaml", f"cluster:\n  component_placement:\n    actor,env,rollout: {placement}\n")
    write("driver/sitecustomize.py", (FAKES / "sitecustomize.py").read_text().replace("/dev/kfd", "/dev/null"))
    given = {"IMAGE_SOURCE": ".", "JOB_RLINF_SCRIPT": "config.yaml", "JOB_RLINF_CONFIG": "config.yaml"}
    done = activate("rlinf", "3,4", arguments, SITE_DEVICES=devices, PYTHONPATH="driver", **given)
    assert done.returncode == refused, done.stderr
    assert ("RLinf would use all 8 devices of this node, and the job has 2" in done.stderr) == refused
