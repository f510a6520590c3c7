"""`merge` and `eval` of a LoRA run of real verl."""

import json
from pathlib import Path

import pytest

from tests.cluster import real_verl

pytestmark = pytest.mark.long
MODEL = "actor_rollout_ref.model"
# The reference takes the adapter straight from the checkpoint's shards, and its scale from the test.
COMPARE = """
import sys, torch, transformers
def load(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
base, reference, merged = load("tiny"), load("tiny"), load(sys.argv[1])
shard = torch.load(f"{sys.argv[2]}/model_world_size_1_rank_0.pt", weights_only=False)
saved = {name: getattr(tensor, "_local_tensor", tensor) for name, tensor in shard.items()}
for name, module in reference.named_modules():
    if (key := f"base_model.model.{name}.lora_A.default.weight") in saved:
        a, b = saved[key], saved[key.replace("lora_A", "lora_B")]
        module.register_forward_hook(lambda _, x, y, a=a, b=b: y + 24 / 4 * x[0] @ a.T @ b.T)
tokens = transformers.AutoTokenizer.from_pretrained(sys.argv[1])("What is 2 + 3?", return_tensors="pt").input_ids
with torch.no_grad():
    wanted = reference(tokens).logits
    error, trained = ((model(tokens).logits - wanted).abs().max().item() for model in (merged, base))
print(f"the logits are {error:.4f} from those of base plus adapter, and the base model's are {trained:.4f}")
assert error < 0.01 and trained > 20 * error
"""


def test_a_lora_run_is_merged_and_scored_as_it_was_trained(user):
    real_verl.set_up(user)
    lora = (f"{MODEL}.lora_rank=4", f"{MODEL}.lora_alpha=24", f"{MODEL}.lora.merge=True")
    steps = ("trainer.total_training_steps=2", "trainer.test_freq=2", "trainer.val_before_train=True")
    job = user.submit("tiny", "--name", "lora", *lora, *steps, "actor_rollout_ref.actor.optim.lr=2e-2")
    user.finish(job, timeout=1500)

    model = json.loads(user.rlslurm("merge", "lora", "--json", "--follow", timeout=900).stdout)["model"]
    print(user.run("python3", "-c", COMPARE, model, f"{job['run_dir']}/global_step_2/actor", timeout=900).stdout)
    assert len({file.stat().st_mode for file in Path(model).rglob("*") if file.is_file()}) == 1

    (scored,) = json.loads(user.rlslurm("eval", "lora", "--json", "--follow", timeout=1500).stdout)
    before, *_, after = ({key: row.get(key) for key in scored["scores"]} for row in user.status(job)["steps"])
    print(before, after, scored["scores"], sep="\n")
    assert scored["scores"] == pytest.approx(after) and after != pytest.approx(before)
