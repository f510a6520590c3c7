"""A job that names one of verl's example scripts, run by its real script's own functions."""

import json
import subprocess

import pytest

from rlslurm.config.settings import Request
from rlslurm.script.plan import make_plan
from rlslurm.script.render import render
from tests.support import cli, write

TRAINER = "python3 -m verl.trainer.main_ppo own=1"
# The ways in which the examples of 0.5.0, 0.7.1 and 0.9.0 end.
STYLES = {
    "quoted": f'set -xeuo pipefail\n{TRAINER} "$@"',
    "unquoted": f"set -x\n{TRAINER} $@",
    "no_arguments": TRAINER,
    "tee": f'mkdir -p logs\n{TRAINER} "$@" 2>&1 | tee logs/run.log',
    "background": f"{TRAINER} $@ 2>&1 > run.log &",
    "positional": f'ENGINE=${{1:-vllm}}\n[ "$ENGINE" = vllm ] || exit 9\n{TRAINER} $@',
    "probing": f'python3 -c "exit(1)" || test -d "$(pwd)/examples/a" && {TRAINER}\necho done',
}


@pytest.fixture
def run(project):
    """Run a function of the job's script as a step does, with a verl that records its arguments and exits 3."""
    write("site_configs/here.toml", f'scheduler = "local"\n[environments.verl]\nsource = "{project}/check out"')
    write("lib/verl/__init__.py", "")
    write(
        "lib/verl/trainer/main_ppo.py",
        f"import json, sys\njson.dump(sys.argv[1:], open('{project}/argv.json', 'w'))\nsys.exit(3)",
    )
    for name, text in STYLES.items():
        write(f"check out/examples/a/run_{name}_X.sh", text)
    write("check out/examples/b/run_job.sh", f"ray job submit -- {TRAINER}")
    write("check out/examples/b/run_other.sh", "python3 -m verl.trainer.main_generation")
    write("check out/examples/b/run_early.sh", f"set -e\nfalse\n{TRAINER}")

    def run(words, function):
        plan = make_plan(Request("here", "grpo-qwen3-8b", (f"verl.example={words}",)))
        step = f"""
            PHASE=train NODE=n1 STEP_DIR=$PWD RUN_DIR=$PWD/run CONTAINER_DIR=$PWD
            export PYTHONPATH=$PWD/lib
            export RLSLURM_CODE=$(declare -p PHASE NODE STEP_DIR RUN_DIR "${{SHARED[@]}}"; declare -f)
            {function}"""
        script = render(plan).removesuffix('main "$@"\n') + step
        return subprocess.run(["bash", write("step.sh", script)], capture_output=True, text=True)

    return run


@pytest.mark.parametrize("style", STYLES)
def test_our_arguments_arrive_whole_and_the_status_is_the_trainers(run, project, style):
    done = run(f"A/ run_{style} x", '"${JOB_COMMAND[@]}" "path=\'/a b/*\'" last=2')
    assert done.returncode == 3, done.stderr
    assert json.loads((project / "argv.json").read_text()) == ["own=1", "path='/a b/*'", "last=2"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("quoted", '2 examples have the words "quoted". Add one from:\n  a/run_quoted_X.sh\n  a/run_unquoted_X.sh\n'),
        ("qwen *", 'no example has the words "qwen *". There are:\n  a/run_background_X.sh\n'),
        ("check", "no example has the words"),
        ("job", "run_job.sh drives Ray itself"),
        ("other", "run_other.sh does not run verl.trainer.main_ppo"),
    ],
)
def test_a_bad_search_fails_before_training(run, words, said):
    done = run(words, "workload::check")
    assert done.returncode == 1 and said in done.stderr


def test_an_example_that_stops_early_fails(run):
    done = run("early", '"${JOB_COMMAND[@]}"')
    assert done.returncode == 1 and "ended before it started the trainer" in done.stderr


def test_an_example_needs_a_checkout():
    write("site_configs/bare.toml", "")
    refusal = cli("render", "--site", "bare", "grpo-qwen3-8b", "--set", "verl.example=8b", status=2).stderr
    assert "try: --set environments.verl.source=" in refusal
