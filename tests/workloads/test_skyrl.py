"""What the skyrl workload derives and refuses, and how its session with a server can end."""

import json
import re
import socket
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlslurm import api, workloads
from rlslurm.config.settings import Request, resolve
from rlslurm.errors import InputError
from rlslurm.workloads.skyrl.layout import COLOCATE, ENGINES, LOCAL, NODES, PER_NODE, WIDTHS
from rlslurm.workloads.skyrl.node import Trainer
from tests.runner import step
from tests.support import ROOT, cli, write

TENSOR, PIPELINE, _ = WIDTHS


@pytest.fixture
def plan(project):
    write("site_configs/amd.toml", '[node]\ndevices = 8\n[environments.skyrl]\nsource = "/workspace/SkyRL"')

    def plan(*overrides, job="tinker-smoke", set=(), smoke=False):
        return workloads.planning("skyrl").plan(resolve(Request("amd", job, tuple(set), overrides, smoke), project))

    return plan


def config(work):
    return {item.key: json.loads(item.text) for item in work.overrides}


def layout(plan, nodes, devices, chosen):
    overrides = (f"{key}={value}" for key, value in chosen.items())
    return config(plan(*overrides, set=[f"nodes={nodes}", f"node.devices={devices}"]))


@pytest.mark.parametrize(
    ("nodes", "devices", "chosen", "expected"),
    [
        (1, 8, {}, (False, 1, 1, 7)),
        (1, 2, {}, (False, 1, 1, 1)),
        (1, 1, {}, (True, 1, 1, 1)),
        (2, 8, {PER_NODE: 8}, (False, 1, 8, 8)),
        (1, 8, {ENGINES: 6}, (False, 1, 1, 6)),
        (1, 8, {TENSOR: 2}, (False, 1, 1, 3)),
        (1, 8, {TENSOR: 8}, (True, 1, 8, 1)),
        (2, 8, {COLOCATE: True, TENSOR: 2, PIPELINE: 2}, (True, 2, 8, 4)),
        (2, 8, {COLOCATE: True, ENGINES: 4}, (True, 1, 4, 4)),
        (1, 8, {LOCAL: False, PER_NODE: 8}, (False, 1, 8, 1)),
    ],
)
def test_the_layout_follows_from_the_allocation(plan, nodes, devices, chosen, expected):
    found = layout(plan, nodes, devices, chosen)
    assert (found[COLOCATE], found[NODES], found[PER_NODE], found[ENGINES]) == expected


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.integers(1, 3),
    st.sampled_from([1, 2, 4, 8]),
    st.fixed_dictionaries(
        {}, optional={COLOCATE: st.booleans(), **dict.fromkeys([NODES, PER_NODE, ENGINES, TENSOR], st.integers(1, 4))}
    ),
)
def test_a_layout_keeps_what_was_set_and_is_refused_only_if_none_fits(plan, nodes, devices, chosen):
    def fits(shape):
        policy, engines = shape[NODES] * shape[PER_NODE], shape[ENGINES] * chosen.get(TENSOR, 1)
        room = policy == engines if shape[COLOCATE] else policy + engines <= nodes * devices
        return room and shape[NODES] <= nodes and shape[PER_NODE] <= devices

    try:
        found = layout(plan, nodes, devices, chosen)
    except InputError:
        assert not any(
            fits({COLOCATE: colocate, NODES: count, PER_NODE: each, ENGINES: engines} | chosen)
            for colocate in (True, False)
            for count in range(1, nodes + 1)
            for each in range(1, devices + 1)
            for engines in range(1, nodes * devices + 1)
        )
    else:
        assert fits(found) and chosen.items() <= found.items()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-6", 1e-6),
        ("False", False),
        ("null", None),
        ("'12'", "12"),
        ("s3://a/b", "s3://a/b"),
        ("[q_proj, 'a,b', 2]", ["q_proj", "a,b", 2]),
        ("{a:{b:[True]},c:x y}", {"a": {"b": [True]}, "c": "x y"}),
    ],
)
def test_an_override_reaches_the_server_with_its_type(plan, text, value):
    assert json.dumps(config(plan(f"+trainer.x={text}"))["trainer.x"]) == json.dumps(value)


def test_each_back_end_gets_only_its_own_keys(plan):
    assert config(plan("max_lora_rank=8", "~trainer.x", set=["skyrl.jax=true"])) == {"max_lora_rank": 8}
    assert config(plan(set=["backend=megatron"]))["keep_runtime_warm_on_last_unload"] is False


def test_smoke_shrinks_all_but_what_was_typed(plan):
    work = plan(job="tinker-grpo-gsm8k", set=["skyrl.options.group-size=4"], smoke=True)
    assert work.command[:4] == ["--max-train-steps=1", "--num-prompts=2", "--group-size=4", "--max-tokens=64"]
    assert (work.total_steps, work.data_recipe["max_train_rows"]) == (1, 32)
    assert plan(job="tinker-grpo-gsm8k").data_recipe == {"layout": "skyrl"}
    assert (plan(job="tinker-server").command, plan(job="tinker-server", smoke=True).command) == ([], ["true"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"tinker-smoke {COLOCATE}=false {ENGINES}=8", "the policy leaves 7 GPU(s), and the engines need 8"),
        (f"tinker-smoke {TENSOR}=16", "1 engine(s) × 16 GPU(s) do not fit"),
        (f"tinker-smoke {NODES}=2", "a policy on 2 node(s)"),
        (f"tinker-smoke {PER_NODE}=8 {ENGINES}=2", "need the same number"),
        (f"tinker-smoke {ENGINES}=0", "must be a whole number above 0"),
        (f"tinker-smoke {COLOCATE}=yes", "must be true or false"),
        ("tinker-smoke trainer.x=[1,", "not a whole list or table"),
        ("tinker-smoke --set skyrl.jax=true trainer.x=1", "the JAX back end has no trainer.x"),
        ("tinker-smoke --set skyrl.jax=true --nodes 2", "one of the job's 2 nodes"),
        ("tinker-smoke --set skyrl.client=command", "has no client"),
        ("tinker-smoke --set skyrl.client=grpo", "names no data"),
        ('tinker-smoke --set model=""', "names no model"),
        ('tinker-smoke --set environments.skyrl.source=""', "where SkyRL's checkout is"),
        ("tinker-grpo-gsm8k --set skyrl.options.reprepare-data=true", "decides the client's --reprepare-data"),
        ("tinker-grpo-gsm8k --set skyrl.client=none", 'skyrl.client is "none"'),
    ],
)
def test_what_cannot_run_is_refused(plan, arguments, message):
    assert message in " ".join(cli("render", "--site", "amd", *arguments.split(), status=2).output.split())


@pytest.mark.parametrize(
    ("line", "facts"),
    [
        ("2026-01-01 10:00:00,123 INFO Train step 12: {'step': 12}", {"step": "12"}),
        ("      step 1/4 tokens=16 loss=3.5", {"step": "1", "total_steps": "4"}),
        ("step:3 - reward:0.5", {"step": "3"}),
        ("[6/7] training steps=4 loss=cross_entropy", {}),
    ],
)
def test_progress_is_read_from_each_clients_lines(line, facts):
    matches = re.finditer(Trainer.progress, line)
    assert {key: text for match in matches for key, text in match.groupdict().items() if text} == facts


@pytest.mark.parametrize(
    ("engine", "timeout", "client", "status", "messages"),
    [
        ("stuck", 1, "touch", 1, ["not ready within 1 s (skyrl.timeout)"]),
        ("broken", 60, "touch", 1, ["could not make a model", "HIP out of memory"]),
        ("absent", 60, "touch", 1, ["No module named skyrl", "the Tinker server died with status 1"]),
        ("fine", 60, "no-such-client", 127, ["cannot run no-such-client"]),
        ("fine", 60, "touch", 0, ["the Tinker server is ready"]),
    ],
)
def test_the_client_runs_only_once_the_server_has_made_a_model(project, engine, timeout, client, status, messages):
    write("uv", f"#!{sys.executable}\n" + (ROOT / "tests/cluster/doubles/tinker_server.py").read_text(), 0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    code = (
        f"ENGINE={engine} program workloads.skyrl.node.session --host=127.0.0.1 --port={port} --log=log -- {client} ran"
    )
    env = {"PATH": f"{project}:{step.PATH}", "TINKER_BASE_URL": f"http://127.0.0.1:{port}"}
    done = step.run(api.plan("rocm", "tinker-smoke"), code, env, MODEL_PATH="model", SKYRL_TIMEOUT=timeout)
    assert done.returncode == status and all(message in done.stdout for message in messages), done
    assert (project / "ran").exists() == (status == 0)
