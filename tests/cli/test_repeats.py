"""What is typed twice is used twice or refused, and what is not checked is said."""

import click
import pytest

from rlslurm.cli import main
from tests.support import cli, write

JOB = ("--site", "sunk", "grpo-qwen3-8b")


def options(command=main, path=()):
    """Every option of every command, with the words that lead to it."""
    yield from ((path, option) for option in command.params if isinstance(option, click.Option))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from options(command.get_command(context, name), (*path, name))


def test_every_option_that_takes_one_value_is_refused_the_second_time():
    single = [(path, option) for path, option in options() if not option.is_flag and not option.multiple]
    assert {("cache", "prune"), ("shell",), ("submit",)} < {path for path, _ in single}
    for path, option in single:
        said = cli(*path, option.opts[0], "1", f"{option.opts[-1]}=2", status=2).stderr
        assert f"{option.opts[-1]} is given 2 times" in said, path


def test_a_flag_may_be_repeated_but_not_opposed():
    cli("sites", "--json", "--json")
    assert "--plot/--no-plot is given 2 times" in cli("metrics", "--plot", "--no-plot", status=2).stderr


def test_the_words_of_a_shells_command_are_not_options():
    assert "is given" not in cli("shell", "--", "a", "--node", "1", "--node", "2", status=2).stderr


@pytest.mark.parametrize(
    "words",
    [
        ("render", *JOB, "--set", "nodes=2", "--nodes", "3"),
        ("sweep", *JOB, "data.seed=1,2", "data.seed=3,4"),
        ("sweep", *JOB, "--vary", "nodes=1,2", "--vary", "nodes=3,4"),
        ("sweep", *JOB, "--vary", "nodes=1,2", "--nodes", "4"),
    ],
    ids=" ".join,
)
def test_two_values_with_no_order_between_them_are_refused(words):
    assert "is given twice" in cli(*words, status=2).stderr


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("data.seed", ("render", *JOB, "data.seed=1", "++data.seed=2")),
        ("data.seed", ("render", *JOB, "--set", "overrides.data.seed=1", "data.seed=2")),
        ("model", ("show", *JOB, "--set", "model=a", "--set=model=b")),
        ("data.seed", ("resume", "1", "data.seed=1", "data.seed=2")),
        ("data.prompt", ("eval", "1", "--set", "data.prompt=a", "--set", "data.prompt=b")),
    ],
)
def test_a_key_that_is_replaced_is_named(key, words):
    assert f"note: {key} is given more than once" in cli(*words, status=None).stderr


def test_the_last_value_of_a_key_is_used_and_what_loses_nothing_needs_no_word():
    assert "data.seed=2" in cli("show", *JOB, "data.seed=1", "data.seed=2").stdout.replace(" = ", "=")
    done = cli("render", *JOB, "+a=1", "+a=1", "--set", "env={A='x'}", "--set", "env={B='y'}")
    assert "A=x" in done.stdout and "B=y" in done.stdout and not done.stderr


@pytest.mark.parametrize("command", [("submit",), ("sweep", "+a=1,2")])
def test_a_submission_says_what_it_could_not_check(scene, command):
    scene.answer(
        "sbatch", "sbatch: Job 3 to start at 2026-12-26T19:22:41 using 2 processors on nodes n1 in partition a"
    )
    write("site_configs/s.toml", "storage.check_shared = false")
    own = ("--set", "command=['bash', 'train.sh']", "data.train_files=/nope.parquet")
    said = cli(command[0], "--dry-run", "--site", "s", "grpo-qwen3-8b", *own, *command[1:]).stderr
    assert "verl's settings were not checked: the job's command is not Python" in said
    assert "/nope.parquet does not exist" in said
