"""What a verl job's script passes to the trainer, held against each version's real config through real Hydra."""

import math

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from rlslurm import assets
from rlslurm.config import layers, overrides
from rlslurm.config.settings import Request
from rlslurm.script.plan import make_plan
from tests import verl_versions
from tests.script import golden
from tests.support import cli, write

A = "actor_rollout_ref"
MICRO = f"{A}.actor.ppo_micro_batch_size_per_gpu"
JOBS = {file.stem: layers.read(file) for file in sorted(assets.JOBS.glob("grpo-*.toml"))}
OFFERED = [(site, job) for site, job in golden.OFFERED if job in JOBS]
CLUSTERS = JOBS["grpo-qwen3-8b"]["sites"]


def planned(site="sunk", job="grpo-qwen3-8b", *words, set=(), smoke=False):
    return make_plan(Request(site, job, tuple(set), words, smoke))


def composed(plan, quick=True):
    return verl_versions.compose(plan.settings.software.version, verl_versions.arguments(plan), quick)


def assert_batches_divide(config, devices):
    """Worked out here, from the composed config, with none of the planner's code."""
    actor, rollout, ref = config[A].actor, config[A].rollout, config[A].ref
    sizes = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
    megatron = actor.strategy == "megatron"
    group = math.prod(actor.megatron[size] for size in sizes) if megatron else actor.ulysses_sequence_parallel_size
    step, mini = config.data.train_batch_size * rollout.n, actor.ppo_mini_batch_size * rollout.n
    assert config.trainer.nnodes * config.trainer.n_gpus_per_node == devices
    assert devices % group == devices % rollout.tensor_model_parallel_size == 0
    assert step % devices == step % mini == 0
    assert rollout.mode == "sync" or step % rollout.agent.num_workers == 0
    assert mini % (devices // group * actor.ppo_micro_batch_size_per_gpu) == 0
    assert step % (devices // group * rollout.log_prob_micro_batch_size_per_gpu) == 0
    assert step % (devices // group * ref.log_prob_micro_batch_size_per_gpu) == 0
    assert not megatron or [ref.megatron[size] for size in sizes] == [actor.megatron[size] for size in sizes]


@pytest.mark.parametrize(("site", "job"), OFFERED)
@pytest.mark.parametrize("smoke", [False, True], ids=["whole", "smoke"])
def test_every_offered_job_composes_for_its_site(site, job, smoke, monkeypatch):
    monkeypatch.setenv("RLSLURM_STEP", "/tmp/step")  # An old verl loads a plug-in's reward from there.
    plan = planned(site, job, smoke=smoke)
    config = composed(plan, quick=smoke)
    OmegaConf.to_container(config, resolve=True)
    rollouts = config[A].rollout.get("nnodes", 0) * plan.settings.site.node.devices
    assert_batches_divide(config, plan.settings.devices - rollouts)
    assert config[A].rollout.n > 1 and config.trainer.save_freq > 0
    if smoke:
        assert config.trainer.total_training_steps == config.trainer.save_freq == config.trainer.test_freq == 2
        assert config.data.max_response_length <= 64 and not config.trainer.val_before_train
        assert plan.work.data_recipe["max_train_rows"] >= 2 * config.data.train_batch_size
        assert plan.work.data_recipe["max_test_rows"] <= 8


@pytest.mark.parametrize("site", CLUSTERS)
@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
@pytest.mark.parametrize("nodes", [1, 2, 4, 8])
def test_the_main_job_scales_on_both_backends(site, backend, nodes):
    plan = planned(site, set=[f"nodes={nodes}", f"backend={backend}"])
    config = composed(plan)
    assert config[A].actor.strategy == backend
    assert (config.data.train_batch_size, config[A].actor.ppo_mini_batch_size) == (1024, 256)
    assert_batches_divide(config, plan.settings.devices)


@pytest.mark.parametrize("version", verl_versions.VERSIONS)
@pytest.mark.parametrize(("job", "backend"), [("grpo-qwen3-8b", "megatron"), ("grpo-qwen2.5-32b", "fsdp")])
def test_a_job_changes_backend_on_every_version(version, job, backend):
    config = composed(planned("sunk", job, set=[f"images.verl.version={version}", f"backend={backend}"]))
    assert config[A].actor.strategy == backend
    assert (config[A].ref.megatron if backend == "megatron" else config[A].actor.fsdp_config).param_offload is True


@pytest.mark.parametrize(("nodes", "micro"), [(1, 32), (2, 20), (4, 20), (8, 20)])
def test_the_micro_batch_is_the_largest_that_divides(nodes, micro):
    assert f"{MICRO}={micro}" in map(str, planned(set=[f"nodes={nodes}"]).work.overrides)


TUTORIALS = {
    ("sunk", "grpo-qwen3-8b"): """
        algorithm.adv_estimator=grpo algorithm.use_kl_in_reward=False data.train_batch_size=1024
        data.max_prompt_length=512 data.max_response_length=1024 data.filter_overlong_prompts=True data.truncation=error
        A.model.use_remove_padding=True A.model.enable_gradient_checkpointing=True A.actor.optim.lr=1e-06
        A.actor.ppo_mini_batch_size=256 A.actor.ppo_micro_batch_size_per_gpu=32 A.actor.use_kl_loss=True
        A.actor.kl_loss_coef=0.001 A.actor.kl_loss_type=low_var_kl A.actor.entropy_coeff=0
        A.actor.fsdp_config.param_offload=False A.actor.fsdp_config.optimizer_offload=False A.rollout.name=vllm
        A.rollout.n=5 A.rollout.tensor_model_parallel_size=2 A.rollout.gpu_memory_utilization=0.6
        A.rollout.log_prob_micro_batch_size_per_gpu=32 A.ref.log_prob_micro_batch_size_per_gpu=32
        A.ref.fsdp_config.param_offload=True trainer.critic_warmup=0 trainer.logger=['console','wandb']
        trainer.project_name=verl_grpo_example_gsm8k trainer.experiment_name=qwen3_8b_function_rm
        trainer.n_gpus_per_node=8 trainer.nnodes=1 trainer.test_freq=5 trainer.total_epochs=1""",
    ("ascend-a3", "grpo-qwen2.5-7b"): """
        algorithm.adv_estimator=grpo data.train_batch_size=1024 data.max_prompt_length=1024
        data.max_response_length=1024 data.filter_overlong_prompts=True data.truncation=error
        A.model.use_remove_padding=False A.actor.optim.lr=5e-08 A.actor.ppo_mini_batch_size=32
        A.actor.ppo_micro_batch_size_per_gpu=2 A.actor.use_kl_loss=True A.actor.kl_loss_coef=0.001
        A.ref.fsdp_config.param_offload=True A.rollout.tensor_model_parallel_size=4 A.rollout.n=5
        A.rollout.gpu_memory_utilization=0.3 A.rollout.log_prob_micro_batch_size_per_gpu=2
        A.rollout.checkpoint_engine.update_weights_bucket_megabytes=4096 trainer.n_gpus_per_node=16
        trainer.test_freq=5 trainer.total_epochs=5""",
    ("ascend", "grpo-qwen2.5-32b"): """
        A.actor.strategy=megatron data.train_batch_size=128 A.actor.ppo_mini_batch_size=32 A.actor.optim.lr=1e-06
        A.actor.ppo_micro_batch_size_per_gpu=1 data.filter_overlong_prompts=False data.truncation=left
        A.model.use_remove_padding=True algorithm.kl_ctrl.kl_coef=0.0 A.actor.megatron.tensor_model_parallel_size=4
        A.actor.megatron.pipeline_model_parallel_size=4 A.ref.megatron.pipeline_model_parallel_size=4
        A.rollout.tensor_model_parallel_size=2 A.rollout.gpu_memory_utilization=0.8 A.rollout.max_model_len=2048
        A.rollout.max_num_batched_tokens=2048 A.rollout.n=16 trainer.val_before_train=False trainer.total_epochs=15
        A.actor.megatron.override_transformer_config.use_flash_attn=True
        A.ref.megatron.override_transformer_config.use_flash_attn=True""",
}


@pytest.mark.parametrize(("site", "job"), TUTORIALS)
def test_the_tutorials_hyperparameters_reach_verl(site, job):
    config = composed(planned(site, job))
    expected = dict(word.replace("A.", f"{A}.", 1).split("=") for word in TUTORIALS[site, job].split())
    assert {key: str(OmegaConf.select(config, key)).replace(" ", "") for key in expected} == expected


@pytest.mark.parametrize("smoke", [False, True])
@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
def test_a_typed_value_is_never_changed(smoke, backend):
    typed = [
        f"{MICRO}=32",
        "trainer.nnodes=1",
        "trainer.logger=[console]",
        "data.train_batch_size=1000",
        "trainer.total_training_steps=7",
        f"{A}.actor.fsdp_config.param_offload=true",
        f"{A}.ref.megatron.tensor_model_parallel_size=8",
    ]
    plan = planned("sunk", "grpo-qwen3-8b", *typed, set=["nodes=2", f"backend={backend}"], smoke=smoke)
    keys = [word.partition("=")[0] for word in typed]
    assert sorted(str(item) for item in plan.work.overrides if item.key in keys) == sorted(typed)


def test_a_value_in_the_users_job_is_never_changed_or_dropped():
    own = [f"{MICRO} = 32", f"{A}.actor.fsdp_config.fsdp_size = 4"]
    write(
        "jobs/mine.toml", 'extends = "grpo-qwen3-8b"\nnodes = 2\nbackend = "megatron"\n[overrides]\n' + "\n".join(own)
    )
    assert {line.replace(" ", "") for line in own} <= set(map(str, planned("sunk", "mine").work.overrides))


def test_the_deprecated_micro_batch_gets_no_successor_beside_it():
    config = composed(planned("sunk", "grpo-qwen3-8b", f"{A}.actor.ppo_micro_batch_size=64"))
    assert (config[A].actor.ppo_micro_batch_size, config[A].actor.ppo_micro_batch_size_per_gpu) == (64, None)


@pytest.mark.parametrize("site", ["sunk", "ascend", "rocm"])
def test_ppo_gets_a_critic_of_the_same_model(site):
    config = composed(planned(site, "grpo-qwen3-8b", "algorithm.adv_estimator=gae", set=["nodes=2"]))
    assert (config.critic.model.path, config.critic.ppo_micro_batch_size_per_gpu) == ("/model", 20)


@pytest.mark.parametrize(
    ("words", "batch"),
    [((), 16), ((f"{A}.rollout.n=8",), 2), ((f"{MICRO}=4",), 64), (("data.train_batch_size=32",), 32)],
)
def test_a_smoke_run_takes_the_smallest_batch_that_fits_what_was_typed(words, batch):
    config = composed(planned("sunk", "grpo-qwen3-8b", *words, set=["nodes=2"], smoke=True))
    assert config.data.train_batch_size == batch
    assert_batches_divide(config, 16)


def test_a_smoke_run_keeps_out_of_the_jobs_own_directory():
    write("jobs/mine.toml", 'extends = "grpo-qwen3-8b"\n[overrides]\ntrainer.default_local_dir = "/runs/real"')
    assert [planned("sunk", "mine", smoke=smoke).work.run_dir for smoke in (False, True)] == ["/runs/real", ""]


@pytest.mark.parametrize(
    "word", ["trainer.nnodes=two", f"{A}.rollout.n=0", "data={a:1}", f"~{A}.actor", "model_engine=x"]
)
def test_a_size_that_makes_no_sense_still_renders(word):
    assert word in cli("render", "--site", "rocm", "grpo-qwen3-8b", "--smoke", word).stdout


TEXT = st.text(st.sampled_from("ab1 '\"\\,:=[]{}()$#%.-_/é漢🙂\t\n")) | st.sampled_from(
    ["true", "1e3", "01", "NULL", "Inf"]
)
SCALARS = TEXT.filter(lambda text: text != "null") | st.integers() | st.floats(allow_nan=False) | st.booleans()


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "b_1"]), inner)))
def test_a_toml_value_reaches_hydras_parser_as_the_same_value(value):
    parsed = OverridesParser.create().parse_override(str(overrides.of("key", value)))
    assert repr(parsed.value()) == repr(value)


@pytest.mark.parametrize(
    ("words", "seed"),
    [
        (["data.val_max_samples=4"], 1),
        (["data.val_max_samples=-1", "data.train_max_samples=64"], 1),
        (["data.val_max_samples=4", "data.seed=7"], 7),
        (["data.val_max_samples=-1"], None),
    ],
)
def test_a_limit_on_the_rows_picks_the_same_rows_at_every_start(words, seed):
    assert composed(planned("local", "grpo-smollm2-135m", *words)).data.seed == seed
