"""A run that goes on from a checkpoint trains with the optimizer's settings that it is given now."""

import importlib
from types import SimpleNamespace

import pytest

from rlslurm import assets

pytestmark = pytest.mark.filterwarnings("ignore:.*(engine is not available|is not an instance|NO_SHARD)")


@pytest.mark.parametrize("rate", [0.8, 0.1])
def test_a_checkpoint_gives_the_moments_and_the_place_in_the_schedule_but_not_the_settings(monkeypatch, tmp_path, rate):
    import torch
    from verl.utils.checkpoint import fsdp_checkpoint_manager as verl
    from verl.utils.torch_functional import get_constant_schedule_with_warmup

    class Manager(verl.FSDPCheckpointManager):
        """verl's own loads the files, here for one rank without a process group."""

        def __init__(self, **settings):
            self.model, self.rank, self.world_size = torch.nn.Linear(1, 1), 0, 1
            self.optimizer = torch.optim.AdamW(self.model.parameters(), **settings)
            self.lr_scheduler = get_constant_schedule_with_warmup(self.optimizer, 4)
            self.checkpoint_load_contents = ["optimizer", "extra"]

        def train(self):
            group = dict(self.optimizer.param_groups[0])
            self.model(torch.ones(1)).backward()
            self.optimizer.step()
            self.lr_scheduler.step()
            return group["lr"], group["weight_decay"], int(self.optimizer.state[self.model.bias]["step"])

    def resumed():
        (manager := Manager(lr=rate, weight_decay=0.5)).load_checkpoint(str(tmp_path))
        return [manager.train(), manager.train()]

    monkeypatch.setattr(torch.distributed, "barrier", lambda: None)
    monkeypatch.syspath_prepend(assets.WORKLOADS / "verl/node/hooks")
    (first := Manager(lr=0.8, weight_decay=0)).train()
    torch.save(first.optimizer.state_dict(), tmp_path / "optim_world_size_1_rank_0.pt")
    torch.save({"lr_scheduler": first.lr_scheduler.state_dict()}, tmp_path / "extra_state_world_size_1_rank_0.pt")
    assert resumed() == [(0.2, 0, 2), (0.4, 0, 3)]
    importlib.import_module("verl_optimizer").keep_settings(SimpleNamespace(FSDPCheckpointManager=Manager))
    assert resumed() == [(rate / 4, 0.5, 2), (rate / 2, 0.5, 3)]
