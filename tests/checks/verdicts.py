"""What real Hydra and one release's own validation say: `python -m tests.checks.verdicts VERSION < CASES.json`."""

import ast
import contextlib
import io
import json
import sys
import types

from tests import verl_versions


def validator(package):
    sys.path.insert(0, str(package.parent))
    if "def validate_config" in (package / "utils/config.py").read_text():
        from verl.trainer.ppo.utils import need_critic, need_reference_policy
        from verl.utils import config as module

        assert module.__file__.startswith(str(package))
        return lambda config: module.validate_config(config, need_reference_policy(config), need_critic(config))

    # 0.5.0 validates in a method of its trainer, whose module needs an older transformers. The method needs nothing.
    tree = ast.parse((package / "trainer/ppo/ray_trainer.py").read_text())
    (method,) = (node for node in ast.walk(tree) if getattr(node, "name", "") == "_validate_config")
    scope = {}
    exec(ast.unparse(method), scope)
    return lambda config: scope["_validate_config"](
        types.SimpleNamespace(
            config=config,
            use_critic=config.algorithm.adv_estimator == "gae",
            use_reference_policy=config.algorithm.use_kl_in_reward or config.actor_rollout_ref.actor.use_kl_loss,
        )
    )


def verdict(version, validate, arguments):
    """Who refuses and why; or two empty strings."""
    stage = "hydra"
    try:
        config = verl_versions.compose(version, arguments, quick=True)
        stage = "verl"
        validate(config)
    except Exception as error:
        return stage, repr(error)
    return "", ""


if __name__ == "__main__":
    with contextlib.redirect_stdout(io.StringIO()):
        check = validator(verl_versions.package(sys.argv[1]))
        verdicts = [verdict(sys.argv[1], check, arguments) for arguments in json.load(sys.stdin)]
    print(json.dumps(verdicts))
