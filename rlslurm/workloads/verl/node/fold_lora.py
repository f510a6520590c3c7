"""Fold a LoRA adapter into the model that verl's merger left beside it.

The merger gives the untrained weights, and an adapter whose lora_alpha is 0 unless the checkpoint records it.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any, NoReturn

import peft
import torch
import transformers
from omegaconf import OmegaConf
from safetensors import SafetensorError, safe_open

SETTINGS = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "target_parameters")
PREFIX = "base_model.model."


def fail(problem: str) -> NoReturn:
    sys.exit(f"error: cannot merge the LoRA adapter: {problem}")


def trainer_config(actor: Path) -> Any:
    """The model's settings, as Hydra recorded them for the attempt that saved this checkpoint."""
    is_sft = actor.name.startswith("global_step_")  # That trainer has one model, and no folder for each role.
    run, table = (actor.parent, "model") if is_sft else (actor.parents[1], "actor_rollout_ref.model")
    files = list(run.glob("hydra/attempt-*/.hydra/config.yaml"))
    earlier = [file for file in files if file.stat().st_mtime <= actor.stat().st_mtime]
    last = max(earlier or files, key=lambda file: int(file.parents[1].name.rpartition("-")[2]), default=None)
    return OmegaConf.select(OmegaConf.load(last), table, default={}) if last else {}


def adapter_settings(actor: Path, trainer: Any) -> dict[str, Any]:
    """From the checkpoint's own records where it has them, and else from the trainer's config."""
    found = {"r": trainer.get("lora_rank"), "lora_alpha": trainer.get("lora_alpha")}
    if parameters := trainer.get("target_parameters"):
        found["target_parameters"] = [parameters] if isinstance(parameters, str) else list(parameters)
    records = [*actor.glob("lora_adapter/adapter_config.json"), *actor.glob("**/adapter/adapter_config.json")]
    if not records and (start := trainer.get("lora_adapter_path")):
        records = [Path(start, "adapter_config.json")]
        if not records[0].is_file():
            fail(f"training began with the adapter in {start}, and its adapter_config.json is gone")
    for file in *actor.glob("lora_train_meta.json"), *records:
        found |= json.loads(file.read_text())
    if not found["r"] or not found["lora_alpha"]:
        fail(f"neither {actor} nor the run's hydra/ records its rank and its lora_alpha")
    if found.get("modules_to_save") or found.get("bias", "none") != "none":
        fail("it trains whole modules or biases too, which verl's merger does not keep")
    return {key: found[key] for key in SETTINGS if found.get(key)}


def adapter_weights(model: Path) -> dict[str, Any]:
    """Under the names that peft saves them by. verl's own `hf_model` has them among the other weights."""
    weights = {}
    for file in sorted(model.glob("*adapter/*.safetensors")) or sorted(model.glob("*.safetensors")):
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118 - It is no dictionary.
                if ".lora_" in name:
                    weights[name.replace(".default", "")] = tensors.get_tensor(name)
    return weights


def base_model(model: Path, trainer: Any) -> Any:
    """The merger's, or, where the checkpoint holds only the adapter, the one that training began with."""
    architecture = json.loads((model / "config.json").read_text())["architectures"][0]
    kind = getattr(transformers, architecture, transformers.AutoModelForCausalLM)
    options = {"torch_dtype": torch.bfloat16, "trust_remote_code": bool(trainer.get("trust_remote_code"))}
    for place in filter(None, (str(model), trainer.get("path"))):
        try:
            loaded, report = kind.from_pretrained(place, output_loading_info=True, **options)
        except (OSError, ValueError, SafetensorError) as error:
            print(f"no base model in {place}: {error}", file=sys.stderr)
            continue
        if not report["missing_keys"]:
            return loaded
        del loaded
    fail(f"the checkpoint lacks the base model, and so does {trainer.get('path') or 'the run'}")


def adapted(base: Any, weights: dict[str, Any], settings: dict[str, Any]) -> Any:
    """The adapter's own names say which modules it changes, whatever pattern chose them."""
    modules = {name for name, module in base.named_modules() if hasattr(module, "weight")}
    targets = {name.removeprefix(PREFIX).partition(".lora_")[0] for name in weights} & modules
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=sorted(targets), **settings))
    if odd := sorted(weights.keys() ^ peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys()):
        fail(f"it does not fit the base model at {odd[0]}")
    peft.set_peft_model_state_dict(model, weights)
    return model


def fold(actor: Path, model: Path) -> None:
    trainer, draft = trainer_config(actor), model.with_name(f"{model.name}.folded")
    settings = adapter_settings(actor, trainer)
    whole = adapted(base_model(model, trainer), adapter_weights(model), settings)
    whole.peft_config["default"].base_model_name_or_path = trainer.get("path")
    whole.save_pretrained(draft / "lora_adapter", save_embedding_layers=False)
    (draft / "lora_adapter/README.md").unlink(missing_ok=True)  # An empty model card.
    whole.merge_and_unload().save_pretrained(draft)
    for file in *model.iterdir(), *actor.glob("**/huggingface/*"):  # The tokenizer, and the like.
        if file.is_file() and ".safetensors" not in file.name and not (draft / file.name).exists():
            shutil.copyfile(file, draft / file.name)
    model.rename(model.with_name(f"{model.name}.base"))  # It goes with the folder in which the job builds the model.
    draft.rename(model)
    print(f"folded the LoRA adapter (rank {settings['r']}, lora_alpha {settings['lora_alpha']}) into the weights")
