"""The skyrl workload on Slurm and Ray, with a stand-in for the server."""

import json
import re
from pathlib import Path

import pytest

STAND_IN = Path(__file__).parent / "doubles/tinker_server.py"
SITE = """
extends = "bed"
[node]
devices = 4
[environments.skyrl]
source = "SkyRL"
activate = ['export PATH=$PWD/bin:$PATH']
"""
# It takes the flags of SkyRL's GRPO client, and reports as that does.
GRPO_CLIENT = """
import argparse, json, os, sys, urllib.request
parser = argparse.ArgumentParser()
flags = "base-model data-dir output-dir max-train-steps num-prompts group-size max-tokens max-train-examples"
for flag in flags.split():
    parser.add_argument("--" + flag, required=True)
parser.add_argument("--no-auto-prepare-data", action="store_true")
args = parser.parse_args()
server = json.load(urllib.request.urlopen(os.environ["TINKER_BASE_URL"]))
json.dump({"server": server, "client": vars(args)}, open("seen.json", "w"))
print(json.dumps({"step": 1, "rollout/avg_reward": 0.25}), file=open(args.output_dir + "/metrics.jsonl", "a"))
print("2026-01-01 00:00:00,000 INFO Train step 1: {'step': 1}")
"""


@pytest.fixture
def user(user):
    user.write("site_configs/amd.toml", SITE)
    user.write("bin/uv", "#!/usr/bin/env python3\n" + STAND_IN.read_text(), 0o755)
    user.write("my model/config.json", "{}")
    return user


def submit(user, *args, **options):
    return user.submit(*args, "--set", "model=./my model", site="amd", **options)


def with_client(user, source, **options):
    user.write("client.py", source)
    user.write("jobs/own.toml", 'workload = "skyrl"\ncommand = ["python3", "client.py"]')
    return submit(user, "own", **options)


def test_the_client_meets_a_ready_server_and_status_shows_its_reward(user):
    user.write("SkyRL/examples/train/amd/grpo_client.py", GRPO_CLIENT)
    hostile = {"RAY_RUNTIME_ENV_HOOK": "ray._private.runtime_env.uv_runtime_env_hook.hook"}
    job = submit(
        user, "tinker-grpo-gsm8k", "--smoke", "--set", "data.source=generated", "trainer.x=[1,'$(id) b']", env=hostile
    )
    user.finish(job)

    seen, run = json.loads((user.dir / "seen.json").read_text()), job["run_dir"]
    server, client = seen["server"], seen["client"]
    assert server["done"] == ["create_model", "unload_model"]
    assert server["base_model"] == client["base_model"] == str(user.dir / "my model")
    assert (server["backend"], server["checkpoints_base"]) == ("fsdp", f"{run}/checkpoints")
    assert json.loads(server["backend_config"]) == {
        "trainer.policy.model.lora.lora_sync_path": f"{run}/lora-sync",
        "trainer.log_path": f"{run}/skyrl-logs",
        "trainer.placement.colocate_all": False,
        "trainer.placement.policy_num_nodes": 1,
        "trainer.placement.policy_num_gpus_per_node": 1,
        "generator.inference_engine.num_engines": 3,
        "trainer.x": [1, "$(id) b"],
    }
    assert "RAY_RUNTIME_ENV_HOOK" not in server["env"] and server["env"]["RAY_ADDRESS"]
    assert server["env"]["SKYRL_DATABASE_URL"] == f"sqlite:///{server['env']['TMPDIR']}/tinker.db"
    assert sorted(path.name for path in Path(client["data_dir"]).iterdir()) == ["train.parquet", "validation.parquet"]
    status = user.status(job)
    assert (status["step"], status["total_steps"], status["reward"]) == (1, 1, 0.25)
    user.assert_nothing_left()


@pytest.mark.long
def test_the_clients_status_is_the_jobs(user):
    log = user.finish(with_client(user, "raise SystemExit(7)"), "FAILED", 7)
    assert "the Tinker client exited with status 7" in log
    user.assert_nothing_left()


@pytest.mark.long
def test_a_dying_server_ends_the_job_while_the_client_still_waits(user):
    client = """
        import contextlib, os, time, urllib.request
        with contextlib.suppress(OSError):
            urllib.request.urlopen(os.environ["TINKER_BASE_URL"] + "/crash", b"{}")
        time.sleep(3600)
    """
    log = user.finish(with_client(user, client), "FAILED", 1)
    assert "Background engine crashed" in log and "the Tinker server died with status 0" in log
    user.assert_nothing_left()


@pytest.mark.long
def test_a_server_stays_up_on_loopback_and_prints_the_way_to_it(user):
    job = submit(user, "tinker-server")
    user.wait_for(job, "TINKER_API_KEY=")
    port, node = re.search(r"ssh -N -L 9000:127\.0\.0\.1:(\d+) -J alice@ctl alice@(n\d)\n", user.log(job)).groups()

    def reaches(host, address):
        return user.run("bash", "-c", f": </dev/tcp/{address}/{port}", host=host, status=None).returncode == 0

    assert reaches(node, "127.0.0.1") and not reaches("ctl", node)
    user.run("scancel", job["job_id"])
    user.finish(job, "CANCELLED", None)
    user.assert_nothing_left()
