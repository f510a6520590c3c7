"""Each rule on sizes fires in the versions that it holds in, and the value that it suggests works."""

import pytest

from rlslurm.workloads.verl.checks.rules import RULES
from rlslurm.workloads.verl.releases import shipped
from tests.support import ROOT, cli

MICRO, MINI = "A.actor.ppo_micro_batch_size_per_gpu", "A.actor.ppo_mini_batch_size"
OLD, ALL, NEW = ("0.5.0", "0.7.1"), tuple(shipped()), ("0.9.0", "0.9.1")
LEGACY, DYNAMIC = "++trainer.use_v1=false", "A.actor.use_dynamic_bsz=true"
MEGATRON = "--set backend=megatron A.actor.megatron"
# The rule, what breaks it, and the versions in which that is an error.
CASES = [
    ("megatron-devices", f"{MEGATRON}.context_parallel_size=3", ALL),
    ("batch-devices", "data.train_batch_size=1028", ALL),
    ("one-micro-batch", f"{MICRO}=8 A.actor.ppo_micro_batch_size=64", ALL),
    ("mini-within-batch", "data.train_batch_size=128", ALL),
    ("global-micro-batch", "A.actor.ppo_micro_batch_size=4", ALL),
    ("sequence-padding", "A.actor.ulysses_sequence_parallel_size=2 A.model.use_remove_padding=false", ALL),
    ("validation-temperature", "A.rollout.val_kwargs.do_sample=true A.rollout.temperature=0", ALL),
    ("devices-allocated", "trainer.nnodes=2", ALL),
    ("mini-per-device", f"{MINI}=1", OLD),
    ("micro-divides-mini", f"--nodes 2 {MICRO}=32", ALL),
    ("micro-divides-mini", f"--nodes 2 {MICRO}=32 {DYNAMIC}", OLD),
    ("rollout-devices", "A.rollout.tensor_model_parallel_size=28", ALL),
    ("prefill-tokens", "A.rollout.max_num_batched_tokens=1024", ("0.5.0",)),
    ("context-length", "data.max_response_length=4000", ("0.5.0",)),
    ("context-length", "A.rollout.max_model_len=8192", ALL[1:]),
    ("dynamic-tokens", f"{DYNAMIC} A.actor.ppo_max_token_len_per_gpu=1024", OLD),
    ("heads", "A.actor.ulysses_sequence_parallel_size=8", ALL),
    ("heads", "A.rollout.tensor_model_parallel_size=8", ALL),
    ("heads", f"--nodes 2 {MEGATRON}.pipeline_model_parallel_size=8", ALL),
    ("agent-workers", "A.rollout.agent.num_workers=7", ("0.7.1",)),
    ("agent-workers", f"A.rollout.agent.num_workers=7 {LEGACY}", ALL[1:]),
    ("engine-batches", f"{MINI}=4", NEW),
    ("engine-batches", "A.ref.log_prob_micro_batch_size_per_gpu=48", NEW),
    ("mini-divides-batch", "data.train_batch_size=1000", ()),
    ("mini-divides-batch", f"data.train_batch_size=1000 {LEGACY}", NEW),
    ("group-devices", f"{MEGATRON}.context_parallel_size=3 {DYNAMIC}", ALL[1:]),
    ("cpus-per-device", "--set node.cpus=16", ALL[1:]),
]


def errors(check, words, version):
    # Before 0.9 there is only the trainer that 0.9 calls legacy.
    return check(words if version in NEW else words.replace(LEGACY, ""), version=version, levels=["error"])


@pytest.mark.parametrize(("rule", "words", "versions"), CASES)
def test_a_rule_fires_in_its_versions_alone_and_its_fix_works(check, rule, words, versions):
    found = {version: [e for e in errors(check, words, version) if e["check"] == rule] for version in ALL}
    assert tuple(version for version in ALL if found[version]) == versions
    for version in versions[:1]:
        assert errors(check, f"{words} {found[version][0]['fix'].partition(';')[0]}", version) == []


def test_every_rule_has_a_case_and_a_row_in_the_manual():
    assert {rule.name for rule in RULES} == {name for name, *_ in CASES}
    page = (ROOT / "docs/reference/checks.md").read_text()
    assert [rule.name for rule in RULES if f"| `{rule.name}` |" not in page] == []


def test_v1_tests_the_log_prob_micro_batch_against_the_padded_batch(check):
    """1000 × 5 samples are padded to 5120, which is 640 a device and not 625."""
    words = "data.train_batch_size=1000 A.rollout.log_prob_micro_batch_size_per_gpu="
    assert errors(check, words + "32", "0.9.1") == []
    assert [error["check"] for error in errors(check, words + "25", "0.9.1")] == ["engine-batches"]


def test_an_error_gives_the_arithmetic_the_files_and_a_value(check):
    micro = "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu"
    said = cli("check", "--site", "here", "job", "--nodes", "2", f"{micro}=32", "trainer.nnode=2", status=2).stdout
    assert (
        "error: the actor's per-device mini-batch (80) is not a multiple of its micro-batch (32)\n"
        "  256 (ppo_mini_batch_size) × 5 (n) ÷ 16 devices = 80\n"
        "  from the command line: actor.ppo_micro_batch_size_per_gpu=32\n"
        "  from grpo-qwen3-8b.toml (built in): actor.ppo_mini_batch_size=256, rollout.n=5\n"
        f"try: {micro}=20\n"
    ) in said
    assert said.endswith("2 error(s), no warning(s)\n")


@pytest.mark.parametrize(
    ("words", "version", "cause"),
    [
        ("trainer.save_freq=-1", "0.9.1", "time-limit"),
        ("trainer.max_actor_ckpt_to_keep=1", "0.5.0", "checkpoint-corrupt"),
        ("data.filter_overlong_prompts=false", "0.7.1", "prompt-too-long"),
        ("--set env.PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", "0.5.0", "expandable-segments"),
        ("A.rollout.n=1", "0.5.0", None),
        ("custom_reward_function.path=model/config.json", "0.9.1", None),
        ("trainer.nnodes=1 --nodes 2", "0.5.0", "ray-not-enough-gpus"),
    ],
)
def test_a_setting_that_would_waste_the_run_is_a_warning(check, words, version, cause):
    assert [(found["level"], found["cause"]) for found in check(words, version=version)] == [("warning", cause)]
