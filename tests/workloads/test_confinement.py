"""All that rlslurm knows of a trainer is in that trainer's folder."""

import ast
import functools
import re

from rlslurm import assets, workloads
from rlslurm.config.keys import names
from rlslurm.config.schema import Job
from rlslurm.workloads.verl import releases
from tests.support import ROOT

PACKAGE = ROOT / "rlslurm"
NAMES = "|".join(name for name in assets.axis("workloads") if name != "ray")
FILES = r"global_step_|latest_checkpointed|data\.pt\b|model_world_size|adapter_checkpoint"
RLINF_KEYS = r"\brunner\.(logger|resume_dir|max_)|\benv\.(train|eval)\."
WORDS = re.compile(rf"(?i:(?<![a-z])({NAMES})(?![a-z]))|{FILES}|{RLINF_KEYS}|actor_rollout_ref|\bval-core")
# Each file, with the words that it may hold.
EXCEPTIONS = {
    # Documented keys of a job: code.verl, code.verl_version, and the default of `workload`.
    "config/code_and_data.py": {"verl"},
    "config/schema.py": {"verl"},
    "script/code.py": {"verl"},
    # A setting in the scripts of 0.2.0.
    "script/upgrade.py": {"rlinf"},
    # The command `import` reads scripts of this trainer only.
    "cli/importing.py": {"verl"},
    # The name of a checkpoint's folder that a workload has by default.
    "workloads/readback.py": {"global_step_"},
    # Help and error messages, which name examples for the user.
    "cli/launch.py": {"global_step_"},
    "cli/metrics.py": {"verl", "skyrl", "rlinf"},
    "cli/why.py": {"verl"},
    "monitor/sources.py": {"verl", "skyrl", "rlinf", "trainer.logger"},
}


@functools.cache
def keys_and_metrics():
    """All of verl's keys that are not also ours, and every trainer's names of metrics."""
    keys = {key for release in releases.shipped() for key in releases.names(release, "fsdp") if "." in key}
    metrics = (each for name in assets.axis("workloads") for each in workloads.metrics(name).NAMES.values())
    return keys.difference(names(Job)) | {name for each in metrics for name in each if "/" in name}


def code_of(source):
    """Each name and text in the code. Comments and docstrings are left out."""
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if not (isinstance(node, ast.Constant) and node in docstrings):
            yield from (value for _, value in ast.iter_fields(node) if isinstance(value, str))


def found_in(source):
    code = "\n".join(code_of(source))
    return {match[0].lower() for match in WORDS.finditer(code)} | set(re.findall(r"[\w./]+", code)) & keys_and_metrics()


def test_shared_code_holds_no_name_key_or_file_of_a_trainer():
    files = (file.relative_to(PACKAGE) for file in PACKAGE.rglob("*.py"))
    shared = [
        file for file in files if file.parts[0] != "runner" and not (file.parts[0] == "workloads" and file.parts[2:])
    ]
    found = {str(file): found_in((PACKAGE / file).read_text()) for file in shared}
    assert {file: words for file, words in found.items() if words} == EXCEPTIONS


def test_the_search_finds_code_and_leaves_out_comments():
    source = '"""SkyRL."""\nfrom a.verl import b  # RLinf\nc = f"{b}/global_step_{b}" + "trainer.save_freq=1"'
    assert found_in(source) == {"verl", "global_step_", "trainer.save_freq"}
