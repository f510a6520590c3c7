"""Every built-in job gets its data and its model from a hub, with the Python and the clients that its image has."""

import pytest

from rlslurm import api
from rlslurm.config import presets
from tests.hub import images
from tests.runner import caching
from tests.script.golden import OFFERED
from tests.support import write

OLDEST_AND_NEWEST = ("verl-0.5", "local")
on_each_image = pytest.mark.parametrize(
    "image",
    [
        pytest.param(image, marks=() if image in OLDEST_AND_NEWEST else pytest.mark.long)
        for image in dict.fromkeys([*images.OF_WORKLOAD.values(), *images.OF_PRESET.values()])
    ],
)


def distinct(image, needed, arguments):
    """The plans for this image, less those whose step is the same command."""
    plans = [(site, api.plan(site, job)) for site, job in OFFERED]
    plans = [plan for site, plan in plans if images.OF_WORKLOAD[site, plan.settings.family] == image]
    for preset in (name for name in presets.names("verl") if images.OF_PRESET[name] == image):
        plans += [api.plan(site, job, set=[f"images.verl.preset={preset}"]) for site, job in OFFERED if site == "sunk"]
    assert plans
    return {arguments(plan): plan for plan in plans if getattr(plan.work, needed)}.values()


@on_each_image
def test_each_job_converts_its_data(hub, image):
    hub.add_gsm8k(train=3, test=2)
    problems = [
        {"question": f"Print {n}.", "input_output": f'{{"inputs": [""], "outputs": ["{n}"]}}'} for n in range(500)
    ]
    hub.add_dataset("likaixin/TACO-verified", {"default": {"train": problems}})
    for plan in distinct(image, "data", caching.data_arguments):
        done, files = caching.data(plan, hub, image)
        assert done.returncode == 0, done.stderr
        if "TACO" in plan.work.data:
            assert (files["test"][0]["data_source"], len(files["test"])) == ("taco", 200)
            assert files["test"][0]["reward_model"]["ground_truth"].startswith('{"inputs"')
        elif plan.work.data != "generated":
            assert sorted(map(len, files.values())) == [2, 3]
            if plan.settings.job.workload == "verl-sft":
                assert files["train"][2]["messages"][-1] == {"role": "assistant", "content": "2 + 1.\n#### 3"}
                continue
            assert files["train"][2]["extra_info"]["answer"] == "2 + 1.\n#### 3"
            assert (files["train"][2].get("reward_model") or files["train"][2]["reward_spec"])["ground_truth"] == "3"


@on_each_image
def test_each_job_downloads_its_model(hub, image):
    # hf_transfer, which some images turn on, takes only files above 50 MB.
    wanted = {"config.json": b"{}", "model.safetensors": bytes(range(256)) * (200 << 10)}
    for plan in distinct(image, "model", caching.model_arguments):
        hub.add_model(plan.work.model, wanted | {"onnx/model.onnx": b"x"})
        done, files = caching.model(plan, hub, image)
        assert done.returncode == 0 and files == wanted, done.stderr
        wanted["model.safetensors"] = b"weights"


@on_each_image
def test_a_hubs_rows_are_mapped_and_mixed_with_those_of_a_file(hub, image, project):
    hub.add_gsm8k(train=1, test=1)
    hub.add_dataset(
        "team/sums", {name: {"train": [{"question": name, "answer": "#### 1"}]} for name in "ab"}, revision="v2"
    )
    sheet = write(project / "a.csv", "q,a\nown 1,1\nown 2,2\n")
    job = f"""
        extends = "grpo-qwen3-8b"
        [data]
        source = "team/sums"
        config = "b"
        revision = "v2"
        test_source = "openai/gsm8k"
        more = [{{ source = "{sheet}", prompt = "q", answer = "a" }}]
    """
    write("jobs/job.toml", job)
    done, files = caching.data(api.plan("sunk", "job"), hub, image)
    assert done.returncode == 0, done.stderr
    starts = {split: [row["prompt"][0]["content"].split()[0] for row in rows] for split, rows in files.items()}
    assert starts == {"train": ["b", "own"], "test": ["test:", "own"]}


@on_each_image
@pytest.mark.parametrize("config", ["", "hardest"])
def test_a_missing_or_wrong_config_is_answered_with_the_key_and_the_choices(hub, image, config):
    hub.add_dataset("team/sums", {name: {"train": [{"question": name}]} for name in ("easy", "hard")})
    plan = api.plan("sunk", "grpo-qwen3-8b", set=["data.source=team/sums", f'data.config="{config}"'])
    done, _ = caching.data(plan, hub, image)
    said = f"team/sums has no {config or 'default'} config: set data.config to one of ['easy', 'hard']\n"
    assert done.returncode == 1 and done.stderr.endswith(said)
