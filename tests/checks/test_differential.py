"""On generated configs, the checks agree with real Hydra and verl's own validation.

RLSLURM_TEST_VERL="0.5.0 0.7.1 0.9.0" chooses other releases; `pytest -s` shows the counts.
"""

import collections
import json
import os
import random
import subprocess
import sys

import pytest

from rlslurm.config.settings import Request
from rlslurm.runs.inputs import Inputs
from rlslurm.script.plan import make_plan
from rlslurm.workloads.verl import checks, releases
from rlslurm.workloads.verl.checks.rules import RULES
from tests import tiny_model, verl_versions
from tests.support import ROOT, write

A = "actor_rollout_ref"
CASES = 400
# The checks on which Hydra or verl's validation have a verdict. The other rules are about later failures.
JUDGED = {"keys", *(rule.name for rule in RULES if rule.at_start)}
MICRO = [f"{A}.actor.ppo_micro_batch_size", *(f"{A}.{role}.log_prob_micro_batch_size" for role in ("rollout", "ref"))]
ODD = [
    "trainer.experiment_name=a,b",
    "trainer.experiment_name='a,b'",
    "trainer.experiment_name=a=b",
    "trainer.experiment_name=naïve",
    "trainer.experiment_name='open",
    "trainer.experiment_name=a b/c:d@e|f%",
    "trainer.logger=[console",
    "trainer.logger=[console, 'wandb']",
    "trainer.logger.0=console",
    "+trainer.logger=[console]",
    "trainer.experiment_name=${trainer.project_name}",
    "trainer={total_epochs:3}",
    "trainer.total_training_steps.inner=1",
    "~trainer.resume_from_path",
    "~trainer.experiment_name",
    "nnodes=2",
    "+mine.deep.key=1",
    f"{A}.model.override_config.attn_implementation=sdpa",
    f"+{A}.model.override_config.attn_implementation=sdpa",
    f"+{A}.ref.megatron.override_transformer_config.recompute_modules=x",
    f"{A}.actor.loss_agg_mode=token-sum",
    f"{A}.actor.loss_agg_mode=token_mean",
]


def sizes(rng, backend):
    """Mostly a config that works, so that a refusal usually has one reason."""
    values = {
        "algorithm.adv_estimator": rng.choice(["grpo"] * 6 + ["gae"]),
        "data.train_batch_size": rng.choice([64, 128, 256, 384, 768, 1024, 1000, 100]),
        f"{A}.actor.ppo_mini_batch_size": rng.choice([16, 32, 48, 64, 64, 128]),
        f"{A}.rollout.n": rng.choice([1, 3, 4, 5, 6, 8, 12]),
        f"{A}.rollout.name": "vllm",
        f"{A}.actor.use_dynamic_bsz": rng.random() < 0.25,
        f"{A}.actor.use_kl_loss": rng.random() < 0.5,
        "algorithm.use_kl_in_reward": rng.random() < 0.2,
        f"{A}.rollout.val_kwargs.do_sample": rng.random() < 0.3,
        f"{A}.rollout.temperature": rng.choice([1.0, 0.7] * 4 + [0]),
    }
    critic = values["algorithm.adv_estimator"] == "gae"
    if critic:
        values["critic.ppo_mini_batch_size"] = rng.choice([32, 64, 512])
    for key in MICRO + ["critic.ppo_micro_batch_size"] * critic:
        for form in rng.choices([["_per_gpu"], [""], [], ["", "_per_gpu"]], [30, 6, 1, 1])[0]:
            values[key + form] = rng.choice([1, 2, 4, 6] if form else [4, 8, 16, 24, 32])
    if backend == "megatron":
        for size in ("tensor_model", "pipeline_model", "context"):
            values[f"{A}.actor.megatron.{size}_parallel_size"] = rng.choice([1] * 6 + [2, 2, 3, 4])
    else:
        values[f"{A}.model.use_remove_padding"] = rng.random() < 0.7
        for role in (f"{A}.actor", f"{A}.ref", "critic"):
            if rng.random() < 0.25:
                values[f"{role}.ulysses_sequence_parallel_size"] = rng.choice([2, 4])
    return [f"{key}={value}" for key, value in values.items()]


def key_word(rng, backend, taken):
    """A key of some release with its default value, perhaps misspelt or with a plus."""
    defaults = rng.choice(list(releases.shipped().values())).defaults(rng.choice([backend] * 4 + ["fsdp", "megatron"]))
    plain = [key for key, value in defaults.items() if type(value) in (int, bool, type(None)) and key not in taken]
    key = rng.choice([key for key in plain if "micro_batch" not in key and not key.startswith("trainer.n")])
    word = f"{key}={json.dumps(defaults[key])}"
    # verl's classes refuse a field that they lack, which no config file can tell; so new keys go elsewhere.
    if key.startswith((f"{A}.actor", "critic", "algorithm")):
        return word
    cut = rng.randrange(1, len(key))
    return rng.choice(["", "", "+", "++"]) + (word[:cut] + "x" + word[cut:] if rng.random() < 0.25 else word)


def generate(rng, version):
    backend = rng.choice(["fsdp", "fsdp", "megatron"])
    words = sizes(rng, backend)
    if (kind := rng.random()) < 0.3:
        words.append(key_word(rng, backend, {word.partition("=")[0] for word in words}))
    elif kind < 0.5:
        words.append(rng.choice(ODD))
    shape = (f"nodes={rng.choice([1, 1, 2, 3, 4])}", f"node.devices={rng.choice([2, 4, 8])}")
    return Request("sunk", "bare", (f"images.verl.version={version}", f"backend={backend}", *shape), tuple(words))


@pytest.mark.parametrize("version", os.environ.get("RLSLURM_TEST_VERL", "0.9.1").split())
def test_the_checks_refuse_exactly_what_hydra_and_verl_refuse(version, project):
    write("jobs/bare.toml", 'model = "a/b"\n[data]\nsource = "openai/gsm8k"')
    tiny_model.write(project / "model")  # verl loads a critic's tokenizer as it validates.
    rng = random.Random(0)
    plans = [make_plan(generate(rng, version)) for _ in range(CASES)]
    cases = [[word.replace("=/model", f"={project}/model") for word in verl_versions.arguments(p)] for p in plans]
    done = subprocess.run(
        [sys.executable, "-m", "tests.checks.verdicts", version],
        input=json.dumps(cases),
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
    )
    assert done.returncode == 0, done.stderr
    counts, rules, disagreements = collections.Counter(), set(), []
    for plan, (stage, reason) in zip(plans, json.loads(done.stdout.splitlines()[-1]), strict=True):
        findings = checks.check(plan, project, Inputs(None, None, None, [], []), None)
        errors = [finding for finding in findings if finding.level == "error" and finding.check in JUDGED]
        counts[stage or "nobody"] += 1
        rules |= {finding.check for finding in errors}
        if bool(errors) != bool(stage) or (stage == "hydra" and "keys" not in {error.check for error in errors}):
            disagreements.append(f"{plan.settings.request.arguments()[3:]}\n{reason}\n{[e.problem for e in errors]}")
    print(f"\nverl {version}: refused by {dict(counts)}; {len(disagreements)} disagreements")
    assert not disagreements, "\n\n".join(disagreements)
    assert rules == JUDGED and min(counts[who] for who in ("hydra", "verl", "nobody")) >= CASES // 10
