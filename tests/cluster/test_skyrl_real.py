"""SkyRL's released server on its JAX CPU back end, trained through the Tinker SDK. It installs several gigabytes."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save

from tests import tiny_model

pytestmark = pytest.mark.long

CLIENT = """
import json, os, tinker
from tinker import types

trainer = tinker.ServiceClient().create_lora_training_client(base_model=os.environ["MODEL_PATH"], rank=8, seed=0)
tokens = trainer.get_tokenizer().encode("abcdefgh", add_special_tokens=False)
datum = types.Datum(
    model_input=types.ModelInput.from_ints(tokens[:-1]),
    loss_fn_inputs={"target_tokens": tokens[1:], "weights": [1.0] * 7},
)
for step in range(1, 31):
    logprobs = trainer.forward_backward([datum], "cross_entropy").result().loss_fn_outputs[0]["logprobs"].data
    trainer.optim_step(types.AdamParams(learning_rate=0.01)).result()
    with open(os.environ["METRICS_FILE"], "a") as file:
        print(json.dumps({"step": step, "loss": -sum(logprobs) / 7}), file=file)
trainer.save_state("last").result()
sampler = trainer.save_weights_and_get_sampling_client()
greedy = types.SamplingParams(max_tokens=6, temperature=0)
sample = sampler.sample(types.ModelInput.from_ints(tokens[:2]), 1, greedy).result().sequences[0]
print("it goes on with", trainer.get_tokenizer().decode(sample.tokens))
"""


@pytest.fixture(scope="session")
def environment():
    """SkyRL needs a Python 3.12 that the cluster's users can read. It is kept for the next run."""
    path = Path(os.environ.get("RLSLURM_TEST_SKYRL", "/var/tmp/rlslurm-skyrl"))
    if not (path / "bin/uv").exists():
        subprocess.run(["micromamba", "create", "-qyp", path, "-c", "conda-forge", "python=3.12", "uv"], check=True)
    install = [path / "bin/uv", "pip", "install", "-q", "--python", path / "bin/python3"]
    # flax reaches into jax, and does not import with every later one.
    subprocess.run([*install, "skyrl[tinker,jax,ray]==0.5.0", "jax==0.11.1", "flax==0.12.10"], check=True)
    return path


def write_model(folder):
    tiny_model.write(folder)
    config, file = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "float32"}))  # SkyRL has no default.
    # The adapter leaves the output layer alone, and a faint one puts a floor under the loss.
    weights = load_file(file)
    file.write_bytes(save(weights | {"lm_head.weight": weights["lm_head.weight"] * 15}, {"format": "pt"}))


def test_the_real_server_learns_what_a_real_client_teaches(user, environment):
    write_model(user.dir / "tiny")
    user.write("client.py", CLIENT)
    user.write("site_configs/jax.toml", f'extends = "bed"\n[container]\nvenv = "{environment}"')
    user.write(
        "jobs/real.toml", 'workload = "skyrl"\nmodel = "./tiny"\ncommand = ["python3", "client.py"]\nskyrl.jax = true'
    )
    job = user.submit("real", site="jax")
    log = user.finish(job, timeout=1200)
    print(log)

    rows = [json.loads(line) for line in Path(job["run_dir"], "metrics/attempt-1.jsonl").read_text().splitlines()]
    print(rows[0], rows[-1])
    assert user.status(job)["step"] == 30 and rows[0]["loss"] > 5 and rows[-1]["loss"] < 1
    assert "it goes on with cdefgh" in log
    assert len(list(Path(job["run_dir"]).glob("checkpoints/*/last.tar.gz"))) == 1
    user.assert_nothing_left()
