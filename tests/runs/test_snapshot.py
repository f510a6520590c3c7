"""What a snapshot of the user's code holds, and what it records."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from rlslurm.errors import InputError
from rlslurm.runs import code_files, snapshot
from tests.support import cli, write


def git(*words, folder="."):
    command = ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=a@example.com", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder="."):
    for words in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(*words, folder=folder)
    return git("rev-parse", "HEAD", folder=folder)


def files(*names):
    for name in names:
        write(name, "A = 1\n")


def take(*named, told=None):
    copy = snapshot.take(named, Path.cwd(), Path.cwd() / "checkpoints", (told if told is not None else []).append)
    held = {str(path.relative_to(copy)) for path in copy.rglob("*") if path.is_file()}
    return copy, {name for name in held if not name.startswith("_origin/")}


def test_the_commit_and_the_diff_give_the_copied_files_again(tmp_path):
    files("pkg/__init__.py", "pkg/gone.py", "pkg/.env", "other.py")
    write(".gitignore", "*.bin")
    head = commit()
    for name in ("pkg/__init__.py", "other.py", "pkg/né w.py", "pkg/weights.bin"):
        write(name, "A = 2\n")
    write("pkg/.env", "KEY=hunter2\n")
    os.remove("pkg/gone.py")
    copy, held = take("pkg", told=(told := []))
    assert held == {"pkg/__init__.py", "pkg/né w.py"}
    assert f"at {head[:10]} with changes" in told[0] and "pkg/.env" in told[1]
    (origin,) = json.loads((copy / "_origin/origin.json").read_text())["repositories"]
    assert (origin["commit"], origin["untracked"]) == (head, ["pkg/né w.py"])
    assert "hunter2" not in (diff := copy / "_origin" / origin["diff"]).read_text()
    git("clone", ".", tmp_path / "again")
    git("apply", diff, folder=tmp_path / "again")
    assert git("status", "--short", folder=tmp_path / "again").split() == ["M", "pkg/__init__.py", "D", "pkg/gone.py"]
    assert "checkpoints" not in git("status", "--short")


def test_what_is_named_is_copied_even_if_git_ignores_it():
    files("scratch/a.py", "scratch/__pycache__/a.pyc", "mine.py", "pkg/__init__.py", "pkg/table.bin")
    write(".gitignore", "scratch\nmine.py\n*.bin")
    commit()
    assert take("scratch", "mine.py", "pkg/table.bin")[1] == {
        "scratch/a.py",
        "mine.py",
        "pkg/__init__.py",
        "pkg/table.bin",
    }


def test_outside_git_a_whole_project_leaves_out_ignored_files_secrets_and_the_stores():
    files("a.py", "big.bin", ".env", "keys/id_rsa", ".venv/x.py", "checkpoints/run_1/x", "logs/1.out", "models/net.py")
    files("models/Qwen-0123456789ab/config.json", "data/a.csv-0123456789ab.lock")
    write(".gitignore", "*.bin")
    os.symlink(".env", "settings")
    assert take(".")[1] == take(".")[1] == {"a.py", ".gitignore", "models/net.py"}


def test_a_module_brings_its_package_and_its_imports():
    write("rewards/main.py", "import json, beside\nfrom lib.text import tidy\ndef f():\n    from space import one")
    write("rewards/beside.py", "import main, top")
    wanted = ("top.py", "lib/__init__.py", "lib/text.py", "lib/words.txt", "space/one.py")
    files(*wanted, "space/two.py", "rewards/unused.py", "json/data.txt")
    assert take("rewards/main.py")[1] == {"rewards/main.py", "rewards/beside.py", *wanted}
    assert take("lib/text.py")[1] == {"lib/__init__.py", "lib/text.py", "lib/words.txt"}


def test_a_fork_outside_the_project_comes_with_its_nested_repositories_and_its_own_commit(tmp_path):
    files("../fork/verl/__init__.py", "../fork/recipe/a.py", "../elsewhere/b.py")
    commit("../fork/recipe")
    os.symlink("../elsewhere", "../fork/linked")
    os.symlink(".", "../fork/loop")
    head = commit("../fork")
    copy, held = take("../fork")
    assert held == {f"_up/fork/{name}" for name in ("verl/__init__.py", "recipe/a.py", "linked/b.py")}
    assert not [path for path in copy.rglob("*") if path.is_symlink()]
    assert json.loads((copy / "_origin/origin.json").read_text())["repositories"][0]["commit"] == head


@pytest.mark.parametrize(
    ("named", "message"),
    [("absent.py", "does not exist"), (".ssh", "secrets"), ("empty", "no file"), ("big", "weights"), ("many", "limit")],
)
def test_a_refusal_comes_before_anything_is_copied(monkeypatch, named, message):
    monkeypatch.setattr(code_files, "MAX_FILES", 3)
    files(".ssh/config", "big/weights", *(f"many/{n}" for n in range(4)))
    os.truncate("big/weights", 1 << 40)
    os.mkdir("empty")
    with pytest.raises(InputError, match=message):
        take(named)
    assert not os.path.exists("checkpoints")


CREDENTIALS = """.env-prod .env_secrets env.local .hf_token .huggingface/token id_ed25519_github id_rsa_cluster id_dsa
    .npmrc .pgpass .kube/config .docker/config.json kaggle.json service-account.json secrets.py secret.yaml
    openai_api_key.txt deep/Credentials.JSON .netrc.bak api_key.txt~ secrets.sh api_keys.py me_accessKeys.csv
    .config/gh/hosts.yml"""


def test_credentials_are_copied_only_where_the_job_names_that_very_file():
    harmless = ["tokenizer.json", "special_tokens_map.json", "answer_key.json", "env.py", "env.yaml", "token.py"]
    files(*(f"tools/{name}" for name in (*CREDENTIALS.split(), *harmless)), "../.aws/config")
    os.symlink("../../.aws/config", "tools/linked")
    write("tools/deploy", "-----BEGIN OPENSSH PRIVATE KEY-----\n")
    write("tools/project-1a2b.json", '{"private_key": "-----BEGIN PRIVATE KEY-----"}')
    assert take("tools", told=(told := []))[1] == {f"tools/{name}" for name in harmless}
    assert "may hold secrets" in told[1] and "and 17 more" in told[1]
    assert take("tools", "tools/kaggle.json")[1] == {f"tools/{name}" for name in (*harmless, "kaggle.json")}


@pytest.mark.parametrize("repository", [".", "..", None])
def test_an_ignored_module_is_left_out_and_the_user_is_told(repository):
    write("rewards/main.py", "import judge_conf, helper, secrets, pkg")
    write("pkg/__init__.py", "from . import local")
    files("rewards/judge_conf.py", "rewards/helper.py", "secrets.py", "pkg/local.py", "pkg/table.bin", "pkg/a.pyc")
    write(".gitignore", "judge_conf.py\nlocal.py\n*.bin\n*.pyc")
    os.symlink("../rewards/judge_conf.py", "pkg/linked.py")
    if repository:
        write("../.gitignore", "*\n!.gitignore")  # As in a home whose repository holds only dot files.
        commit(repository)
    wanted = {"rewards/main.py", "rewards/helper.py", "pkg/__init__.py"}
    assert take("rewards/main.py", told=(told := []))[1] == wanted
    assert told[2].endswith("does not name them: pkg/linked.py, pkg/local.py, pkg/table.bin, rewards/judge_conf.py")
    assert take("rewards/main.py", "rewards/judge_conf.py")[1] == wanted | {"rewards/judge_conf.py"}

    write("jobs/j.toml", 'workload = "ray"\ncommand = ["true"]\ncode.paths = ["rewards/main.py"]')
    said = cli("check", "--site", "local", "j").stdout
    assert "rewards/main.py imports rewards/judge_conf.py, which is ignored by git" in said
    assert "pkg/__init__.py imports pkg/local.py" in said and "imports secrets.py, which may hold secrets" in said
    assert said.count(" imports ") == 3


def test_a_submodules_changes_are_in_the_diff(tmp_path):
    files("../lib/a.py", "../lib/b.py", "../lib/.env", "pkg/__init__.py")
    pinned, local = commit("../lib"), ("-c", "protocol.file.allow=always")
    git("init")
    git(*local, "submodule", "add", tmp_path / "lib", "pkg/lib")
    commit()
    write("pkg/lib/a.py", "A = 2\n")
    commit("pkg/lib")
    write("pkg/lib/b.py", "A = 3\n")
    write("pkg/lib/.env", "KEY=hunter2\n")
    copy, _ = take("pkg")
    (origin,) = json.loads((copy / "_origin/origin.json").read_text())["repositories"]
    assert (origin["submodules"], origin["untracked"]) == ({"pkg/lib": pinned}, [])
    assert "hunter2" not in (diff := copy / "_origin/1.diff").read_text()
    git(*local, "clone", "--recurse-submodules", ".", tmp_path / "again")
    git("apply", diff, folder=tmp_path / "again")
    assert [(tmp_path / "again/pkg/lib" / name).read_text() for name in ("a.py", "b.py")] == ["A = 2\n", "A = 3\n"]
