"""`merge` of a LoRA checkpoint, in each form that verl leaves one in, with real peft and a tiny model."""

import json
import sys
from pathlib import Path

import pytest

from rlslurm.workloads.verl.node.merge import merge
from tests import tiny_model, verl_versions
from tests.support import write

TOKENS = [[5, 9, 77, 200, 31]]
HYDRA = "actor_rollout_ref: {{model: {{path: {base}, lora_rank: 4, lora_alpha: {alpha}, lora_adapter_path: null}}}}"


@pytest.fixture
def trained(project):
    """A model with an adapter, for a checkpoint at run/global_step_2."""
    import peft
    import torch
    import transformers

    tiny_model.write(project / "base")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=24, target_modules=r".*\.1\..*(q|down)_proj", init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), config)
    for name in "config.json", "tokenizer.json", "tokenizer_config.json":
        write(f"run/global_step_2/actor/huggingface/{name}", Path("base", name).read_text())
    write("run/hydra/attempt-1/.hydra/config.yaml", HYDRA.format(base=project / "base", alpha=24))
    return model


def fold():
    from rlslurm.workloads.verl.node import fold_lora  # It imports torch.

    fold_lora.fold(Path("run/global_step_2/actor").absolute(), Path("out").absolute())


def as_the_merger_leaves_it(model):
    """The base model, and the adapter with a lora_alpha of 0."""
    tiny_model.write(Path("out"))
    model.save_pretrained("out/lora_adapter")
    write("out/lora_adapter/adapter_config.json", json.dumps({"r": 4, "lora_alpha": 0}))


def assert_is_trained(model):
    import peft
    import torch
    import transformers

    def load(path):
        return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)

    models = model, load("out"), peft.PeftModel.from_pretrained(load("base"), "out/lora_adapter"), load("base")
    wanted, *others = (each(torch.tensor(TOKENS)).logits for each in models)
    merged, adapter, base = ((logits - wanted).abs().max().item() for logits in others)
    assert max(merged, adapter) < 0.01 and base > 0.1
    assert Path("out/tokenizer.json").exists()


@pytest.mark.parametrize("record", [None, "lora_train_meta.json", "lora_adapter/adapter_config.json"])
def test_the_adapter_is_folded_in_at_the_scale_that_it_was_trained_with(trained, record):
    as_the_merger_leaves_it(trained)
    if record:
        write(f"run/global_step_2/actor/{record}", json.dumps({"r": 4, "lora_alpha": 24}))
        write("run/hydra/attempt-1/.hydra/config.yaml", HYDRA.format(base="gone", alpha=16))
    fold()
    assert_is_trained(trained)


@pytest.mark.parametrize("form", ["adapter", "hf_model"])
def test_without_the_base_models_weights_the_runs_own_model_is_taken(trained, form):
    from safetensors.torch import save_file

    write("out/config.json", Path("base/config.json").read_text())
    if form == "adapter":
        trained.save_pretrained("out/adapter")
    else:
        save_file(trained.state_dict(), "out/model.safetensors", {"format": "pt"})
    fold()
    assert_is_trained(trained)


def test_an_unknown_scale_is_not_guessed(trained):
    as_the_merger_leaves_it(trained)
    Path("run/hydra/attempt-1/.hydra/config.yaml").unlink()
    with pytest.raises(SystemExit, match="lora_alpha"):
        fold()


@pytest.mark.long
@pytest.mark.parametrize(("version", "only_adapter"), [("0.5.0", False), ("0.7.1", False), ("0.9.1", True)])
def test_the_task_gives_the_trained_model_with_each_verls_own_merger(trained, version, only_adapter, monkeypatch):
    import torch

    weights = {name: value for name, value in trained.state_dict().items() if "lora_" in name or not only_adapter}
    torch.save(weights, "run/global_step_2/actor/model_world_size_1_rank_0.pt")
    write("run/global_step_2/actor/fsdp_config.json", json.dumps({"FSDP_version": 1, "world_size": 1}))
    # transformers 5 has renamed a class that the older mergers import.
    write(
        "shim/sitecustomize.py",
        """
        import transformers.utils.import_utils as imports
        lookup = imports._LazyModule.__getattr__
        imports._LazyModule.__getattr__ = lambda self, name: lookup(self, name.replace("Vision2Seq", "ImageTextToText"))
        """,
    )
    monkeypatch.setenv("PYTHONPATH", f"{verl_versions.package(version).parent}:{Path('shim').absolute()}")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    merge(Path("run/global_step_2/actor").absolute(), "fsdp", Path("out").absolute())
    assert_is_trained(trained)
