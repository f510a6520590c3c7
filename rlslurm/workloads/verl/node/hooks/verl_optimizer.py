"""Train with the job's learning rate and optimizer's settings. An FSDP checkpoint would bring back its own."""

import functools
from typing import Any

SETTINGS = ("initial_lr", "weight_decay", "betas", "eps")


def keep_settings(module: Any) -> None:
    load = module.FSDPCheckpointManager.load_checkpoint

    @functools.wraps(load)
    def load_checkpoint(manager: Any, *args: Any, **options: Any) -> Any:
        optimizer, schedule = manager.optimizer, manager.lr_scheduler
        groups, rates = getattr(optimizer, "param_groups", ()), list(getattr(schedule, "base_lrs", ()))
        wanted = [{key: group[key] for key in SETTINGS if key in group} for group in groups]
        result = load(manager, *args, **options)
        for group, settings in zip(getattr(optimizer, "param_groups", ()), wanted, strict=False):
            group.update(settings)
        if rates and rates != schedule.base_lrs:
            print(f"the learning rate is the job's {rates[0]}, not the checkpoint's {schedule.base_lrs[0]}", flush=True)
            schedule.base_lrs, schedule.last_epoch = rates, schedule.last_epoch - 1
            schedule.step()
        return result

    module.FSDPCheckpointManager.load_checkpoint = load_checkpoint
