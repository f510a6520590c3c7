"""A job's services in its plan: Ray's share of the allocation, the model to cache, and what is refused."""

import json

import pytest

from rlslurm import api, checks
from rlslurm.config.services import Service
from rlslurm.runner import services
from rlslurm.runner.job import Failure
from rlslurm.runs.inputs import locate
from rlslurm.script.services import model_of
from tests.runner import step
from tests.support import cli, write

SERVER = 'command = ["serve", "{port}"]\n'


def job(keys, top=""):
    write("jobs/job.toml", f'extends = "grpo-qwen3-8b"\n{top}\n[services.judge]\n{keys}')
    return "job"


@pytest.mark.parametrize(
    ("keys", "nodes", "share"),
    [("", 2, (2, 8)), ("nodes = 2", 3, (1, 8)), ("devices = 4", 1, (1, 4)), ('on = "each"\ndevices = 4', 2, (2, 4))],
)
def test_the_trainer_gets_what_the_services_leave(keys, nodes, share):
    plan = api.plan("sunk", job(SERVER + keys, f"nodes = {nodes}"))
    given = {item.key: item.value for item in plan.work.overrides}
    assert (given["trainer.nnodes"], given["trainer.n_gpus_per_node"]) == share
    assert f"--nodes={nodes}" in plan.directives and plan.facts["devices"] == nodes * 8


@pytest.mark.parametrize(
    ("keys", "top", "said"),
    [
        ("nodes = 1", "nodes = 2", "has no command"),
        ('command = ["vllm serve x --port {port}"]', "", 'command = ["vllm", "serve"'),
        ('command = ["serve"]', "", "is not told its port"),
        ('command = ["serve", "{port}", "{model}"]', "", "has no model"),
        ('command = ["serve", "{port}", "{services.judge.url}"]', "", "only the trainer can reach"),
        (SERVER + "nodes = 1", "", "nodes = 2"),
        (SERVER + 'nodes = 1\non = "head"', "nodes = 2", "both `on` and `nodes`"),
        (SERVER + 'on = "all"', "", "head, each"),
        (SERVER + "devices = 8", "", "none is left for training"),
        (SERVER + "devices = 1", "nodes = 2", "on the head alone"),
        (SERVER + "nodes = 1\ndevices = 9", "nodes = 2", "a node has 8"),
        (SERVER + "nodes = 2\nkeeps_state = true", "nodes = 3", "keeps state"),
        (SERVER + 'ready = "http://localhost/health"', "", "not an HTTP path"),
        (SERVER + 'image = "Not An Image"', "", "is not an image reference"),
        (SERVER + 'setup = ["true"]', "", "no image to run it in"),
        (SERVER + 'model = "run:sft"', "", "neither a hub id nor a path"),
        (SERVER + 'model_revision = "v1"', "", "names no model's branch"),
        (SERVER + 'env.OPENAI_API_KEY = "abc"', "", "is a secret"),
        (SERVER + "redy = 1", "", "services.judge.ready"),
        (SERVER + '[services."a b"]\n' + SERVER, "", "cannot be part of a variable's"),
        (SERVER + "[services.JUDGE]\n" + SERVER, "", "would share RLSLURM_SERVICE_JUDGE_URL"),
        (SERVER, 'env.URL = "{services.jduge.url}"', "try: {services.judge.url}"),
        (SERVER, 'before_training = ["echo {services.judge.url}"]', "runs before the services"),
    ],
)
def test_what_could_only_fail_in_the_job_is_refused(keys, top, said):
    assert said in cli("render", "--site", "sunk", job(keys, top), status=2).stderr


@pytest.mark.parametrize(("preset", "table"), [("0.5.0-vllm", "+"), ("0.9.1-vllm", "+reward.")])
def test_an_address_that_is_typed_without_quotes_raises_no_alarm(preset, table, project):
    word = table + "custom_reward_function.reward_kwargs.url={services.judge.url}/v1"
    quiet = ["storage.check_shared=false", "wandb=false", f"images.verl.preset={preset}"]
    found = checks.without_slurm(api.plan("sunk", "grpo-judge", word, set=quiet), project, None)
    assert [
        finding.problem for finding in found if "config.json" not in finding.problem and finding.level != "note"
    ] == []


def test_an_address_needs_a_service_and_an_image_needs_containers():
    said = cli("render", "--site", "sunk", "grpo-qwen3-8b", "+a={services.judge.url}/v1", status=2).stderr
    assert "{services.judge.url} in the command line" in said and "[services.NAME]" in said
    assert "runs no containers" in cli("render", "--site", "local", job(SERVER + 'image = "a/b"'), status=2).stderr


@pytest.mark.parametrize(
    ("command", "keys", "model"),
    [
        ("vllm serve Qwen/Qwen3-8B --port 1", {}, "Qwen/Qwen3-8B"),
        ("python3 -m sglang.launch_server --model-path=/models/a", {}, "/models/a"),
        ("python3 retrieve.py --model intfloat/e5-base-v2", {}, "intfloat/e5-base-v2"),
        ("litellm --model openai/gpt-4o", {"isolated": False}, ""),
        ("vllm serve /opt/baked", {"image": "a/b"}, ""),
        ("vllm serve {model}", {"model": "a/b"}, "a/b"),
    ],
)
def test_the_model_in_a_command_is_found(command, keys, model):
    assert model_of(Service(command=command.split(), **keys)) == model


def test_a_services_image_and_model_are_among_what_is_prepared_before_the_queue(project):
    plain = locate(api.plan("sunk", "grpo-qwen3-8b"), project)
    keys = 'command = ["vllm", "serve", "team/judge", "--port={port}"]\nimage = "vllm/vllm-openai:v1"'
    found = locate(api.plan("sunk", job(keys)), project, {"VERL_TAG": ""})
    more = sorted(path.name.rpartition("-")[0] for path in set(found.missing) - set(plain.missing))
    assert more == ["team--judge", "vllm-openai_v1"] and (found.image, found.model) == (plain.image, plain.model)
    assert "is not a folder" in locate(api.plan("sunk", job(SERVER + 'model = "/no/such"')), project).errors[0]


def test_a_command_reaches_the_node_word_for_word_and_addresses_are_filled_in():
    command = ["it's", "$HOME ~", "", "a\nb", '{"a": "{port}"}', "#x"]
    plan = api.plan("sunk", job(f"command = {json.dumps(command)}"))
    (service,) = services.of(node := step.job(plan))
    assert service.command == command
    assert services.fill(node, "{services.judge.host}:{services.judge.port}/{x}") == f"{service.url[7:]}/{{x}}"
    with pytest.raises(Failure, match="is not the url"):
        services.fill(node, "{services.other.url}")


@pytest.mark.parametrize(
    ("site", "given", "share", "seen"),
    [
        ("sunk", {}, [0, 7], "CUDA=0,1,2,3,4,5,6"),
        ("sunk", {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [3, 1], "CUDA=7"),
        ("rocm", {"CUDA_VISIBLE_DEVICES": "2,3,4"}, [1, 2], "HIP=3,4"),
        ("rocm", {}, [8, 0], "HIP=-1"),
        ("ascend", {}, [6, 2], "ASCEND_RT=6,7"),
    ],
)
def test_a_slurm_step_sees_only_its_share_of_the_devices(site, given, share, seen):
    code = "services::narrow_devices; accelerator::activate; env | sed -n 's/_VISIBLE_DEVICES=/=/p'"
    done = step.run(api.plan(site, "grpo-qwen3-8b"), code, given, STEP_DEVICES=list(map(str, share)), STEP_NODES="all")
    assert done.stdout.split() == [seen], done.stderr
