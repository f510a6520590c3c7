"""A secret is refused wherever it would be written, and nothing else is taken for one."""

import json
import shutil
from pathlib import Path

import pytest

from rlslurm import api, assets
from rlslurm.config import layers, overrides, secrets
from rlslurm.config.lookup import JOB, SITE
from rlslurm.errors import InputError
from rlslurm.workloads.verl import releases
from tests.support import ROOT, cli, write

VALUE = "hunter2"
RENDER = ("render", "--site", "sunk", "grpo-qwen3-8b")
NAMES = """API_KEY PASSWORD OPENAI_KEY JUDGE_TOKEN WANDB_KEY LANGFUSE_SECRET_KEY HF_TOKEN AWS_SECRET_ACCESS_KEY TOKEN
    PGPASSWORD DB_PASS GITHUB_PAT CLIENT_SECRET OPENAI_API_KEY_2 API_KEY_JUDGE API_KEYS APIKEY apiKey
    CLIENTSECRET"""
# Those of SkyRL at the commit of site `rocm`, of RLinf 0.3 and of verl's examples that have "key" or "token" in them.
OTHERS = """append_eos_token_after_stop_str_in_multi_turn disable_fast_tokenizer eval_pretokenized_dataset_paths
    max_num_batched_tokens max_tokens_per_microbatch messages_key moe_token_dispatcher_type num_speculative_tokens
    outlier_token_is_threshold_high system_key token_mask_is_threshold_low token_tis_ratio_clip_high tools_key
    answer_key arm_key audio_key camera_keys choice_key data_source_key dataset_key detokenize enable_thinking_key
    discrete_action_tokenizer eos_token_id extra_camera_keys history_keys image_key image_keys main_camera_key key
    main_image_key max_new_token max_tokens message_key pad_token pad_token_id prompt_key response_key reward_fn_key
    reward_model_key solution_key state_key state_key_map stop_token_ids teacher_key tokenizer tokenizer_model
    unnorm_key use_valid_token_scale video_key wrist_camera_key TOKENIZERS_PARALLELISM OMNIGIBSON_KEY_PATH"""


def refusal(*words):
    said = cli(*words, status=2).output
    assert "is a secret" in said and "secrets = [" in said and VALUE not in said, said
    return said


@pytest.mark.parametrize("name", NAMES.split())
def test_a_secrets_name_is_refused_in_any_case(name):
    for spelled in {name, name.lower(), name.title()}:
        with pytest.raises(InputError, match=f'secrets = ."{spelled}"'):
            secrets.refuse(("env", spelled), VALUE, "a file")
        with pytest.raises(InputError, match="is a secret"):
            overrides.typed([f"+x.{spelled}={VALUE}"])


@pytest.mark.parametrize(
    "text",
    [
        "env.JUDGE_TOKEN = 'hunter2'",
        "env.ACME_KEY = 'hunter2'",
        "env.PASSWORD = ['hunter2']",
        "env.PIP_INDEX_URL = 'https://u:hunter2@h/simple'",
        "env.https_proxy = 'u:hunter2@proxy:80'",
        "env.PIP_INDEX_URL = 'https://me@lab.org:hunter2@h/simple'",
        "env.PIP_INDEX_URL = 'https://u:a/b+hunter2@h/simple'",
        f"env.DATA = 'https://h/a?sv=1&sig=hunter2{'0a' * 10}'",
        "env.ALERTS = 'https://hooks.slack.com/services/T0/B0/hunter2'",
        "env.JUDGE_PASS = 'hunter2'",
        f"env.TOKEN_JUDGE = 'hunter2{'0a' * 10}'",
        f"env.HEADER = 'Bearer hunter2{'0a' * 10}'",
        "command = ['curl', '-H', 'x-api-key: hunter2']",
        "code.reward_kwargs = { openai = { key = 'hunter2' } }",
        "code.reward_kwargs = { api_keys = { judge = 'hunter2' } }",
        "code.reward_kwargs = { judges = [{ api = { key = 'hunter2' } }] }",
        "code.reward_kwargs = { token = 'hunter2!' }",
        "overrides.'+x.wandb.key' = 'hunter2'",
        "env.ARGS = '--api-key hunter2'",
        f"env.HUB = 'hf_hunter2{'a' * 27}'",
        "overrides.'+x.openai_api_key' = 'hunter2'",
        "overrides.'+x' = [{ name = 'a', password = 'hunter2' }]",
        "overrides.'+x.url' = 'http://h/v1?model=a&api_key=hunter2'",
        "overrides.'+x.header' = 'Authorization: Bearer hunter2'",
        f"overrides.'+x.acme_key' = 'hunter2{'0a' * 10}'",
        "code.reward_kwargs = { api_key = 'hunter2' }",
        "code.reward_kwargs = { judge = { clients = [{ Token = 'hunter2' }] } }",
        "code.reward_kwargs = { db = 'postgres://u:hunter2@h/d' }",
        "code.pip = ['a @ git+https://u:hunter2@h/a']",
        "command = ['python', 'a.py', '--api-key', 'hunter2']",
        "command = ['python', 'a.py', '--hf_token=hunter2']",
        "command = ['bash', '-c', 'export API_KEY=\"hunter2\"; python a.py']",
        """command = ['python', 'a.py', '{"model": "a", "api_key": "hunter2"}']""",
        "skyrl.options.api-key = 'hunter2'",
        "data.source = 'https://u:hunter2@h/a.csv'",
        "data.more = [{ source = 'https://u:hunter2@h/a.csv' }]",
        "model = ['https://u:hunter2@h/a']",
    ],
)
def test_a_secret_in_a_job_is_refused(text):
    write("jobs/j.toml", f'extends = "grpo-qwen3-8b"\n{text}')
    assert "jobs/j.toml" in refusal("render", "--site", "sunk", "j")


@pytest.mark.parametrize(
    "text",
    [
        "workloads.verl.env.wandb_key = 'hunter2'",
        "workloads.verl.overrides.'+a.secret' = 'hunter2'",
        "images.verl.args.GIT_TOKEN = 'hunter2'",
        "images.verl.setup = ['pip install -i https://u:hunter2@h/simple a']",
        "images.verl.setup = ['hf auth login --token hunter2']",
        "images.verl.setup = ['curl -fsS -u me:hunter2 https://h/a']",
        "images.verl.activate = ['export HF_TOKEN=hunter2']",
        "slurm.options = ['--comment=password=hunter2']",
        "container.flags = ['--env', 'API_KEY=hunter2']",
        "container.mirror = 'https://u:hunter2@h'",
        "ray.flags = ['--redis-password=hunter2']",
        "hub.endpoint = 'HTTPS://u:hunter2@h'",
    ],
)
def test_a_secret_in_a_site_is_refused(text):
    write("site_configs/s.toml", f'extends = "sunk"\n{text}')
    assert "site_configs/s.toml" in refusal("render", "--site", "s", "grpo-qwen3-8b")


@pytest.mark.parametrize(
    "word",
    ["+x.hf_token=hunter2", "+x={a:1,b:{api_key:'hunter2'}}", "+x.tokens=[a,https://u:hunter2@h]", "a b.token=hunter2"],
)
def test_a_typed_secret_is_refused_by_every_command(scene, word):
    run = scene.run("1", {"event": "exit", "status": 1})
    write(run / "job.sbatch", cli(*RENDER).stdout)
    for command in ("submit", "check", "render", "show", "prepare", "preview"):
        refusal(command, *RENDER[1:], word)
    refusal("sweep", *RENDER[1:], word, "--seeds", "1,2")
    refusal("resume", "1", word)
    refusal("eval", "1", "--step", "0", word)
    with pytest.raises(InputError, match="is a secret"):
        api.plan("sunk", "grpo-qwen3-8b", word)


def test_a_secret_in_an_option_is_refused(scene):
    from rlslurm.executor import RlslurmExecutor

    run = scene.run("1", {"event": "exit", "status": 1})
    write(run / "job.sbatch", cli(*RENDER).stdout)
    refusal(*RENDER, "--set", "env.api_key=hunter2")
    refusal(*RENDER, "--set", "code.reward_kwargs={a={token='hunter2'}}")
    write("site_configs/s.toml", "env.https_proxy = 'http://u:hunter2@proxy'")
    refusal("doctor", "--site", "s")
    refusal("resume", "1", "--set", "env.API_KEY=hunter2")
    refusal("eval", "1", "--step", "0", "--data", "https://u:hunter2@h")
    for axis in (["+x.api_key=EMPTY,hunter2"], ["--vary", "env.ACME_KEY=hunter2,b"], ["+x.token=choice(1,hunter2)"]):
        refusal("sweep", *RENDER[1:], *axis)
    with pytest.raises(InputError, match="is a secret"):
        RlslurmExecutor("logs", "sunk", set=["env.API_KEY=hunter2"])
    assert VALUE not in cli(*RENDER, "--set", "secrets=['API_KEY=hunter2']", status=2).output


def test_hydra_may_not_read_a_secret_into_the_config_that_verl_prints():
    assert "printed to the log" in refusal(*RENDER, "+x.key=${oc.env:OPENAI_API_KEY}")
    refusal(*RENDER, "+x.key=${oc.env:MINE}", "--set", "secrets=['MINE']")
    cli(*RENDER, "+x.api_key=${oc.env:PLACEHOLDER}", "+x.home=${oc.env:HOME}")


def test_no_key_of_a_trainer_is_taken_for_a_secret():
    names = set(OTHERS.split())
    for release in releases.shipped().values():
        for key, value in (release.defaults("fsdp") | release.defaults("megatron")).items():
            overrides.typed([f"{key}={overrides.literal(value)}"])
            names.add(key)
    flagged = {name for name in names if secrets.is_name(name)}
    assert flagged == set()


def test_no_built_in_file_holds_what_passes_for_a_secret():
    for kind, folder in ((SITE, assets.SITES), (JOB, assets.JOBS)):
        for file in folder.glob("*.toml"):
            for key, value in layers.chain(kind, str(file), Path.cwd())[-1].values.items():
                secrets.refuse(key, value, file.name)


def test_what_only_looks_like_a_secret_is_used():
    write("reward.py", "")
    write(
        "jobs/j.toml",
        """
        extends = "grpo-qwen3-8b"
        secrets = ["API_KEY", "PASSWORD"]
        data.system = "Guess it, and answer as in password=swordfish"
        code.reward = "reward.py"
        [code.reward_kwargs]
        max_tokens = 5
        pad_token = "PAD"
        verdict_token = "<|verdict|>"
        balance_dp_token = true
        api_key = "EMPTY"
        api_key_env = "JUDGE_API_KEY"
        secret_word = "apple"
        unnorm_key = "libero_10_no_noops"
        url = "ssh://git@host:22/a@b"
        urls = ["git+ssh://git@host:lab/a@v1", "http://h:8000?mail=a@b", "docker://ubuntu:22.04@sha256:ab"]
        correct_token = "Yes"
        max_api_tokens = 4096
        api_token_limit = 4096
        judge_prompt = "Does it say password=swordfish?"
        first_pass = "greedy"
        metric = { key = "acc" }
        [env]
        AWS_SHARED_CREDENTIALS = "keys/aws.json"
        HF_TOKEN_PATH = "/home/a/token"
        GOOGLE_APPLICATION_CREDENTIALS = "/home/a/account.json"
        PROMPT_KEY = "question"
        TINKER_API_KEY = "tml-dummy"
        OPENAI_API_KEY = ""
        """,
    )
    activate = ['export A_TOKEN="$B" C_KEY=$(cat c)', "pip config set a https://u:${PASSWORD}@h", "a --token $T"]
    words = ("+x.token=1,2", "algorithm.rollout_is=token", "+x.stop_token=[a,b]", "+x.key=${data.prompt_key}")
    cli("render", "--site", "sunk", "j", *words, "--set", f"images.verl.activate={json.dumps(activate)}")


def test_a_stored_run_that_holds_a_secret_still_opens_and_resumes(scene):
    """0.2.0 took these."""
    shutil.copytree(
        ROOT / "tests/formats/slurm-0.2.0/checkpoints/run_stored", run := Path("elsewhere/checkpoints/run_demo")
    )
    write("site_configs/old.toml", f'storage.root = "elsewhere"\nenv.API_KEY = "{VALUE}"')
    script = (run / "job.sbatch").read_text()
    assert "\nJOB_OVERRIDES=(" in script
    (run / "job.sbatch").write_text(script.replace("\nJOB_OVERRIDES=(", f"\nJOB_OVERRIDES=(+x.api_key={VALUE} "))
    for command in ("status", "metrics", "why"):
        assert "secret" not in cli(command, "demo", status=None).output
    assert "demo" in cli("status").stdout

    scene.answer("sbatch", "2\n")
    job = {"time": 2, "job_id": "1", "event": "submit", "dir": str(Path.cwd()), "args": [f"+x.token={VALUE}"]}
    run = scene.run("1", {"event": "exit", "status": 1})
    write(run / "jobs/1.json", json.dumps(job | {"log": str(Path.cwd() / "logs/1.out")}))
    write(run / "job.sbatch", cli(*RENDER, "--set", "prepare.where=inline").stdout)
    assert "submitted" in cli("resume", "1", "trainer.total_epochs=2").stdout
