"""A site that is this machine, a small model's config, and `check` as a user runs it."""

import json
import os

import pytest
from click.testing import CliRunner

from rlslurm.cli import main
from tests.support import write

# Qwen2.5-7B's sizes.
MODEL = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
    "vocab_size": 152064,
    "tie_word_embeddings": False,
}


@pytest.fixture(autouse=True)
def sbatch(project, tmp_path, monkeypatch):
    """Set what sbatch says. The machine's own, if it has one, is never asked; nor are the user's logins or disks."""

    def answer(text, status=0):
        write(tmp_path / "bin/said", text)
        write(tmp_path / "bin/sbatch", f'#!/bin/bash\ncat >/dev/null; cat "${{0%/*}}/said" >&2; exit {status}', 0o755)

    answer("sbatch: Job 3 to start at 2026-12-26T19:22:41 using 2 processors on nodes n[1-2] in partition gpu\n")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("HF_HOME", "HF_TOKEN_PATH", "NETRC", "WANDB_MODE", "WANDB_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("rlslurm.checks.storage.free_bytes", lambda path: 1 << 50)
    return answer


@pytest.fixture
def check(project):
    """The findings of some levels, for a job on eight devices. A. stands for actor_rollout_ref."""
    site = ('extends = "sunk"', "storage.check_shared = false", 'node.device_memory = "140G"')
    # An image of which only the stated version is known.
    write(
        "site_configs/here.toml", "\n".join([*site, 'images.verl.reference = "lab/verl:1"', "images.verl.setup = []"])
    )
    write("jobs/job.toml", 'extends = "grpo-qwen3-8b"\nwandb = false\nmodel = "./model"')
    write("model/config.json", json.dumps(MODEL))

    def check(*words, version="0.5.0", levels=("error", "warning"), env=None):
        words = [word.replace("A.", "actor_rollout_ref.") for text in words for word in text.split()]
        command = ["check", "--json", "--site", "here", "job", "--set", f"images.verl.version={version}", *words]
        result = CliRunner().invoke(main, command, env=env, catch_exceptions=False)
        findings = json.loads(result.stdout)
        assert result.exit_code == (2 if any(finding["level"] == "error" for finding in findings) else 0)
        return [finding for finding in findings if finding["level"] in levels]

    return check
