"""`rlslurm import`, as a user runs it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from rlslurm.cli import importing
from rlslurm.script.read import Script
from scripts import measure_import
from tests.importer import oracle
from tests.support import ROOT, cli, write

TRAIN = "python3 -m verl.trainer.main_ppo actor_rollout_ref.model.path=org/m data.train_files=a data.val_files=b"
KEY = "0123456789abcdef0123456789abcdef01234567"


def page():
    """The manual's script, and its job."""
    text = (ROOT / "docs/how-to/import.md").read_text()
    return [re.search(rf"```{kind}\n(.*?)```", text, re.DOTALL)[1] for kind in ("sh", "toml")]


def imported(text, *words, env=None):
    """The job, which renders, and what the user is told."""
    said = cli("import", write("run.sh", text), "--force", "-o", "job.toml", *words, env=env).stderr
    cli("render", "--site", "sunk", "job.toml", "--set", "images.verl.preset=0.9.1-vllm")
    return msgspec.toml.decode(Path("job.toml").read_text()), said


def refusal(text, *words, env=None):
    said = cli("import", write("run.sh", text), "-o", "job.toml", *words, status=2, env=env).stderr
    assert not os.path.exists("job.toml")
    return said


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n"), str.rstrip])
def test_the_manuals_script_becomes_the_manuals_job(saved):
    script, job = page()
    Path("run.sh").write_bytes(saved(script).encode())
    assert cli("import", "run.sh", "--site", "sunk", env={"MODEL": None}).stdout == job


def test_nothing_is_run_and_nothing_but_the_job_is_written(project):
    write("kept", "text")
    write("lib.sh", "rm kept; touch sourced")
    os.mkfifo("pipe")
    write(
        "run.sh",
        f"""
        /bin/rm kept; : >kept; echo x >>{project}/kept; exec 3>opened; cat <>both; tee teed <kept; sed -i s/t/x/ kept
        x=$(touch a) y=`touch b`; cat <(touch c) > >(touch d); eval 'touch e'; bash -c 'touch f'; a[$(touch g)]=1
        source lib.sh; trap 'touch h' EXIT; command -p touch i; enable -f x y; kill -9 $PPID; mkdir j && cd j
        source {project}/pipe; cat {project}/pipe /dev/zero; read line <{project}/pipe; echo x >/dev/tcp/127.0.0.1/9
        {TRAIN} >log 2>&1 &
        """,
    )
    watched = """
import sys
def watch(event, arguments):
    if event.startswith(("subprocess.", "socket.", "os.exec", "os.fork", "os.kill", "os.posix_spawn", "os.system")):
        print("event", event)
sys.addaudithook(watch)
from rlslurm.cli import main
main()
"""
    done = subprocess.run([sys.executable, "-c", watched, "import", "run.sh", "-o", "job.toml"], capture_output=True)
    assert (done.returncode, done.stdout) == (0, b""), done.stderr
    assert (
        sorted(os.listdir()) == ["job.toml", "kept", "lib.sh", "pipe", "run.sh"] and Path("kept").read_text() == "text"
    )
    assert all(text in done.stderr for text in (b"lib.sh, line 1: rm", b"line 3: kill", b"output to a file"))


def test_an_sbatch_file_gives_its_sizes_and_its_container_gives_mounts_and_variables():
    write(
        "inner.sh",
        f"{TRAIN} trainer.nnodes=$N trainer.n_gpus_per_node=$SLURM_GPUS_ON_NODE "
        "trainer.experiment_name=x-$SLURM_JOB_ID",
    )
    job, said = imported(
        """
        #!/bin/bash
        #SBATCH -N 3 -t 90 -A lab --gres=gpu:h100:4 --mem 200G -o x.out --mail-type=END --exclusive
        module load cuda
        #SBATCH --qos=late
        nodes=($(scontrol show hostnames)); head=$(srun -w "${nodes[0]}" hostname -I)
        if [[ $head == *" "* ]]; then head=${head%% *}; fi
        export RAY_ADDRESS=$head:6379 NCCL_IB_HCA=mlx5 STAMP=$(uuidgen) PATH=/opt/bin:$PATH
        until ray status | grep -q ready; do sleep 1; done
        srun -J ray --export=A=1 apptainer exec -B /data:/data,/x --env N=$SLURM_NNODES i.sif bash -c ". inner.sh"
        """
    )
    assert [job[key] for key in ("nodes", "time", "mounts")] == [3, "01:30:00", ["/data:/data", "/x"]]
    assert job["env"] == {"A": "1", "N": "3"}
    assert job["overrides"]["trainer"] == {"n_gpus_per_node": 4, "experiment_name": "x"}
    for_site = re.search(r"site's file:\n(.*?)\nNotes", said, re.DOTALL)[1]
    assert msgspec.toml.decode(for_site) == {
        "slurm": {"account": "lab", "device_type": "h100", "exclusive": True, "options": ["--mail-type=END"]},
        "node": {"devices": 4, "memory": "200G"},
        "env": {"NCCL_IB_HCA": "mlx5"},
    }
    cli("show", "--site", write("s.toml", f'extends = "sunk"\n{for_site}'), "job.toml")
    assert all(
        text in said for text in ("$STAMP, whose", "$PATH, which", "--output", "after the first", "$SLURM_JOB_ID")
    )


def test_a_ray_job_gives_its_variables_and_a_recipe_its_command_and_code():
    write("env.yaml", 'working_dir: ./\npip: [a]\nenv_vars:\n  A: 1\n  B: "${OWN}/b"')
    write("recipe/dapo/main_dapo.py", "")
    write("lib/tool.py", "")
    job, said = imported(
        f"""
        export OWN=x PYTHONPATH=$PWD/lib:/gone:$PYTHONPATH
        ray job submit --runtime-env env.yaml -- {TRAIN.replace("verl.trainer.main_ppo", "recipe.dapo.main_dapo -cn d")}
        """
    )
    assert job["command"] == ["python3", "-m", "recipe.dapo.main_dapo", "-cn", "d"]
    assert (job["env"], job["code"]) == ({"OWN": "x", "A": "1", "B": "x/b"}, {"paths": ["recipe/dapo", "lib"]})
    assert "`pip` of Ray's" in said and "/gone on $PYTHONPATH" in said
    job, _ = imported(
        f"""ray job submit --runtime-env-json='{{"env_vars": {{"A": "'$(id)'", "B": "2"}}}}' -- {TRAIN}"""
    )
    assert job["env"] == {"B": "2"}


def test_files_outside_the_project_are_mounted(tmp_path):
    data = write(tmp_path / "data/train.parquet", "")
    job, _ = imported(
        f"{TRAIN} data.train_files=[{data},{write('own.parquet', '').absolute()}] data.val_files=/no/file"
    )
    assert job["mounts"] == [f"{data.parent}:ro"]
    job, said = imported(
        f"""
        export HF_HUB_OFFLINE=1 HF_HOME={data.parent}
        docker run --mount type=bind,src=/a,dst=/b,ro -v $(mktemp -d):/c image {TRAIN} data.train_files={data}
        """
    )
    assert job["mounts"] == ["/a:/b:ro", str(data.parent)] and "the mount …:/c" in said
    assert "model" not in job  # It is in the user's own cache, and cannot be downloaded.


def test_overrides_that_toml_cannot_hold_keep_their_meaning_and_order():
    job, _ = imported(f"""{TRAIN} +a.b.c=1 '+a.b={{x:2}}' ~d.e f.g='"null"' +h.i=1 h.i=2 j=k j.l=3 m.n=""")
    assert job["command"][3:] == ["+a.b.c=1", "+a.b={x:2}", "~d.e", 'f.g="null"']
    assert oracle.of_job("sunk", "job.toml", Path.cwd()).words[-4:] == ["+h.i=2", "j=k", "j.l=3", "m.n=''"]


def test_only_a_job_that_is_not_verbatim_gets_a_critic_model():
    imported(f"{TRAIN} algorithm.adv_estimator=gae")
    assert (
        "critic.model.path" not in cli("render", "--site", "sunk", "job.toml").stdout.partition("# rlslurm-runner")[0]
    )
    assert "'critic.model.path=" in cli(
        "render", "--site=sunk", "job.toml", "--set=verl.verbatim=false"
    ).stdout.replace("\\", "")


def test_a_command_with_a_script_or_a_config_needs_no_model_or_data():
    for command in ("['bash', 'run.sh']", "['python3', '-m', 'verl.trainer.main_ppo', '--config-name=mine']"):
        assert (
            "JOB_MODEL="
            not in cli("render", "--site=sunk", write("j.toml", f"command = {command}")).stdout.partition(
                "# rlslurm-runner"
            )[0]
        )
    assert "names no model" in cli("render", "--site=sunk", write("j.toml", "nodes = 1"), status=2).stderr


def test_nodes_are_the_sum_of_the_pools():
    start = TRAIN.replace("trainer.main_ppo", "experimental.one_step_off_policy.main_ppo")
    for sizes, nodes in (("2 8 3 8", 5), ("1 6 1 2", 1)):
        keys = (f"{pool}.{key}" for pool in ("trainer", "rollout") for key in ("nnodes", "n_gpus_per_node"))
        assert (
            imported(f"{start} {' '.join(map('='.join, zip(keys, sizes.split(), strict=True)))}")[0]["nodes"] == nodes
        )


def test_a_second_trainer_is_listed_and_sft_gets_its_workload():
    text = f"""
        python3 prepare.py --out data &&
          torchrun --nnodes 2 --nproc_per_node=4 -m verl.trainer.sft_trainer model.path=org/m data.train_files=a
        for try in 1 2; do {TRAIN}; done
        """
    job, said = imported(text)
    assert (job["workload"], job["nodes"], job["model"], "command" in job) == ("verl-sft", 2, "org/m", False)
    assert job["overrides"]["trainer"] == {"n_gpus_per_node": 4} and "main_ppo, which --call 2 imports" in said
    assert "workload" not in imported(text, "--call", "2")[0]
    assert "starts 2 trainer(s)" in cli("import", "run.sh", "--call", "3", status=2).stderr


def test_the_site_answers_questions_about_devices():
    text = f"""
        kind=$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)
        [ $kind = gpu ] && n=$(nvidia-smi -L | wc -l) || n=1
        {TRAIN} a.kind=$kind a.n=$((n / 2))
        """
    assert imported(text, "--site", "sunk")[0]["overrides"]["a"] == {"kind": "gpu", "n": 4}
    assert imported(text, "--site", "ascend")[0]["overrides"]["a"] == {"kind": "npu", "n": 0}


def test_inputs_and_assumptions_are_reported():
    text = f"""
        [ -f /not/here ] || exit 1
        [ -d saved ] && mode=auto || mode=disable
        {TRAIN} a.b=${{GIVEN:-1}} a.c=$MISSING a.mode=$mode a.day=$(date +%Y) a.f=$(echo "scale=2;1/8" | bc) "$@" \\\x20
        a.lost=1
        """
    job, said = imported(text, "--", "--resolve", "a.d=4", env={"GIVEN": "2"})
    assert job["overrides"]["a"].items() >= {"b": 2, "c": "", "mode": "disable", "d": 4, "f": 0.12}.items()
    assert job["command"][-1] == "--resolve"
    told = (
        "environment: $GIVEN",
        "empty: $MISSING",
        "a.mode depends on",
        "time in a.day",
        "a.lost=…",
        "a blank argument",
    )
    assert [text for text in told if text not in said] == []


def test_no_secret_reaches_the_job_or_the_terminal():
    write(".env", f"export JUDGE_API_KEY=j{KEY}")
    job, said = imported(
        f"""
        source .env
        export K={KEY} HF_TOKEN=hf_{KEY} OPENAI_API_KEY=$OUTER_API_KEY COPY=$OUTER_API_KEY DB=pg://me:pw{KEY}@db/x
        export LATER_TOKEN=$(vault read x) SAME=h{KEY[::-1]}; SLACK_TOKEN=$SAME
        wandb login $K; curl -H "Authorization: Bearer b{KEY}" url
        {TRAIN}
        """,
        env={"OUTER_API_KEY": f"o{KEY}"},
    )
    assert job["secrets"] == ["JUDGE_API_KEY", "K", "OPENAI_API_KEY", "COPY", "DB", "LATER_TOKEN", "SAME"]
    assert "env" not in job and KEY[:12] not in said + Path("job.toml").read_text() and "$HF_TOKEN, a secret" in said


@pytest.mark.parametrize(
    "text, message",
    [
        (f"{TRAIN} +a.api_key={KEY}", "is a secret"),
        (f"MY_TOKEN=t{KEY}; {TRAIN} +a.b=$MY_TOKEN", "the secret $MY_TOKEN"),
        (f"MY_TOKEN=t{KEY}; echo bad $MY_TOKEN; exit 1; {TRAIN}", "it prints: bad …"),
        (f"n=2\nif lscpu | grep -q AMD; then n=4; fi\n{TRAIN} a.b=$n", "branches on it at line 2"),
        (f"n=0; for f in $(ls); do n=$((n + 1)); done; {TRAIN} a.b=$n", "depends on the output of `ls`"),
        (f"case $(hostname) in gpu*) n=1 ;; *) n=2 ;; esac; {TRAIN} a.b=$n", "depends on the output of `hostname`"),
        (f"h=$(hostname); n=1; [[ $h == a* && $h == *z ]] && n=2; {TRAIN} a.b=$n", "depends on the output"),
        (f"{TRAIN} $(more_arguments)", "needs the output of `more_arguments`"),
        (f"{TRAIN} +a.password=x$(cat file)", "is a secret"),
        (f"set -u; {TRAIN} a.b=$SIZE", "SIZE=VALUE rlslurm import"),
        (f": ${{1:?usage}}; {TRAIN}", "arguments after its name"),
        (f"#SBATCH --array=0-3\n{TRAIN} a.b=$SLURM_ARRAY_TASK_ID", "SLURM_ARRAY_TASK_ID=VALUE"),
        (f"{TRAIN} a.b=$((0.5 * 2))", "arithmetic"),
        (f"{TRAIN} a.b=${{c.d}}", "in single quotes"),
        (f"a=1\nif true; then\n{TRAIN}", "line 2, before any trainer: it is not valid bash: `fi` is missing"),
        (f"f() {{ f; }}; f; {TRAIN}", "without end"),
        (f"source run.sh; {TRAIN}", "without end"),
        (f"x=ab; while :; do x=$x$x; done; {TRAIN}", "grows past"),
        (f"echo {{1..99999999}}; {TRAIN}", "grows past"),
        ("torchrun --nnodes=2 -m verl.trainer.fsdp_sft_trainer a.b=1", "on 2 nodes"),
        ("pip install verl\nbash train.sh", "line 2: bash train.sh, which cannot be read here"),
        ("", "starts no trainer"),
        ("#" * 300_000, "larger than the limit"),
    ],
    ids=lambda text: text.replace(TRAIN, "")[:30],
)
def test_what_cannot_be_known_is_refused(text, message):
    said = refusal(text)
    assert message in said and KEY not in said


@pytest.mark.parametrize(
    "text, message",
    [
        ("n=$(cat token)", "the output of `cat` (line 1)"),
        ("n=$(nproc); n=$((n * 2))", "the output of `nproc`"),
        ("n=http://$(hostname -i | awk '{print $1}'):80", "http://…:80, where … is the output of `hostname`"),
        ("source gone.sh", "a variable that gone.sh may set"),
        ("while :; do n=$((n + 1)); done", "a loop that does not end"),
    ],
)
def test_a_value_that_only_a_run_gives_is_left_to_fill_in(text, message):
    write("token", KEY)
    said = cli("import", write("run.sh", f"{text}\n{TRAIN} +a.b=$n"), "-o", "job.toml", status=1).stderr
    assert f"To fill in:\n  a.b: {message}" in said and KEY not in said + Path("job.toml").read_text()
    assert "a.b has no value yet" in cli("render", "--site=sunk", "job.toml", status=2).stderr
    assert "+a.b=7" in cli("render", "--site=sunk", "job.toml", "a.b=7").stdout


@pytest.mark.parametrize(
    "server, url",
    [
        ("nohup python retrieve.py >log 2>&1 &", "http://127.0.0.1:8000"),
        ("srun -N1 vllm serve org/judge", "http://localhost:8000"),
        ("uvicorn app:app &", "http://$(hostname):$(shuf -i 1-9 -n 1)"),
    ],
)
def test_the_address_of_the_scripts_own_server_is_left_to_a_service(server, url):
    write("run.sh", f"{server}\nray start --block &\nexport JUDGE={url}\n{TRAIN} +a.b={url}/v1 &")
    said = cli("import", "run.sh", "-o", "job.toml", status=1).stderr
    assert re.findall(r"line (\d): .*; if training calls it, make it one of the job's `services`", said) == ["1"]
    assert ("`shuf`" in said) == ("shuf" in url)
    override, variable = re.findall(r'and write ("{services.NAME.url}.*")', said)
    text = Path("job.toml").read_text().replace('"???"', override, 1) + '[services.NAME]\ncommand = ["x", "{port}"]'
    write("job.toml", text.replace("NAME", "judge"))
    assert "env.JUDGE has no value yet" in cli("render", "--site=sunk", "job.toml", status=2).stderr
    write("job.toml", text.replace('"???"', variable).replace("NAME", "judge"))
    assert "{services.judge.url}/v1" in cli("render", "--site=sunk", "job.toml").stdout


def test_the_address_of_any_other_server_stays():
    job, _ = imported(f"python serve.py &\n{TRAIN} +a.b=http://judge:80/v1")
    assert job["overrides"]["+a.b"] == "http://judge:80/v1"
    assert imported(f"{TRAIN} +a.b=http://localhost:80 &")[0]["overrides"]["+a.b"] == "http://localhost:80"


def test_a_file_that_the_script_writes_for_the_trainer_is_named():
    write("run.sh", f"echo x >tools.yaml; f=$(mktemp); echo y | tee $f\n{TRAIN} a.b=./tools.yaml a.c=$f >train.log")
    said = cli("import", "run.sh", status=1).stderr
    assert re.findall(r"(a\.\w).* the script writes", said) == ["a.b", "a.c"]


@pytest.mark.parametrize(
    "start, checkout", [("", "."), ("cd lib", "lib"), ("export PYTHONPATH=$PWD/lib", "lib"), ("#SBATCH -D lib", "lib")]
)
def test_the_verl_that_the_script_would_import_is_the_jobs_fork(start, checkout):
    write(f"{checkout}/verl/__init__.py", "")
    write(f"{checkout}/verl/version/version", "0.4.1.dev\n")
    assert imported(f"{start}\n{TRAIN}")[0]["code"] == {"verl": checkout, "verl_version": "0.4.1.dev"}
    assert "trainer.logger=[console,wandb]" in oracle.of_job("rocm", "job.toml", Path.cwd()).words


def test_a_checkout_that_the_script_may_have_installed_is_named():
    write("verl/verl/__init__.py", "")
    job, said = imported(f"#SBATCH --array=0-3\n{TRAIN}")
    assert "code" not in job and 'code.verl = "verl"' in said and "--array; the job is one task" in said


def test_an_imported_critic_needs_no_hub_on_the_nodes():
    imported(f"{TRAIN} algorithm.adv_estimator=gae critic.model.path=org/critic")
    for estimator, keys in ("gae", ["critic.model.path"]), ("grpo", []):
        words = ("--site=apptainer", "job.toml", f"algorithm.adv_estimator={estimator}")
        assert Script(cli("render", *words).stdout).words("JOB_MORE_MODEL_KEYS") == keys
        assert "would ask the hub" not in cli("check", *words, status=None).stdout


def test_distillation_from_the_teacher_alone_may_have_one_sample():
    teacher = "distillation.enabled=True distillation.nnodes=1 distillation.n_gpus_per_node=8"
    imported(f"{TRAIN} algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=1 {teacher}")
    words = ("check", "--site=sunk", "job.toml", "--set=images.verl.preset=0.9.1-vllm")
    assert "GRPO compares" in cli(*words, status=None).stdout
    alone = cli(*words, "distillation.distillation_loss.use_task_rewards=false", status=None).stdout
    assert "GRPO compares" not in alone and "no checkpoint is ever saved" in alone


def test_an_override_that_the_script_drops_is_refused():
    assert "does not pass a.b on" in refusal(TRAIN, "a.b=1")


def test_a_loop_that_waits_for_ever_is_passed():
    job, said = imported(f"while true; do sleep 1; done\n{TRAIN}\nwhile :; do sleep 60; done\nfi")
    assert job["model"] == "org/m" and "line 1, line 3: a loop that does not end" in said and "not valid bash" in said


def test_a_pattern_that_takes_for_ever_is_ended(monkeypatch):
    monkeypatch.setattr(importing, "MOST_SECONDS", 0.3)
    assert "processor time" in refusal(f"[[ {'a' * 60}b =~ ^(a+)+$ ]]; {TRAIN}")


def test_other_files_are_refused_and_kept():
    Path("wide.sh").write_text(TRAIN, encoding="utf-16")
    Path("latin.sh").write_bytes(f"# caf\xe9\n{TRAIN} a.b=\"'\xe9'\"".encode("latin-1"))
    cli("render", "--site", "sunk", "grpo-qwen3-8b", "-o", "own.sbatch")
    for name, message in {
        "wide.sh": "UTF-8",
        "latin.sh": "UTF-8",
        "own.sbatch": "has a job",
        ".": "plain",
        "no": "exist",
    }.items():
        assert message in cli("import", name, status=2).stderr
    script, mine = write("run.sh", TRAIN), write("mine.toml", "nodes = 9")
    assert "--force" in cli("import", script, "-o", mine, status=2).stderr
    assert "the script itself" in cli("import", script, "-o", script, "--force", status=2).stderr
    assert (script.read_text(), mine.read_text()) == (TRAIN, "nodes = 9")


def test_the_measurement_tells_a_round_trip_from_a_difference(project, tmp_path):
    if not oracle.has_sandbox():
        pytest.skip("needs user namespaces and overlayfs")
    write(
        "examples/same.sh",
        page()[0].replace("--nodes=2 ", "--nodes=2\n#SBATCH ") + "echo x >made; /usr/bin/rm -r examples",
    )
    write("examples/asks.sh", f'set -u; {TRAIN} a.b="$SIZE" a.c=$1')
    write("examples/other.sh", f"#SBATCH --nodes=1\n{TRAIN} trainer.experiment_name=a-$SLURM_JOB_ID")
    write("examples/none.sh", "pip install verl")
    files = measure_import.scripts(project)
    found = {file.stem: measure_import.measure(project, file, "sunk", tmp_path / "j.toml")[0] for file in files}
    assert found == {"same": "round trip", "asks": "round trip", "other": "differs", "none": measure_import.NO_TRAINER}
    assert os.listdir() == ["examples"]
