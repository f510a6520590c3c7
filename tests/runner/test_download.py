"""A model's download, by the real clients of Hugging Face and ModelScope from a hub on loopback."""

import pytest

from rlslurm import api
from tests.runner import caching

KEPT = {"config.json": b"{}", "model.safetensors": b"weights"}
FILES = KEPT | {"onnx/model.onnx": b"x", "q4.gguf": b"x"}


def plan(site, model, *settings):
    return api.plan(site, "grpo-qwen3-0.6b", set=[f"model={model}", *settings])


def test_the_sites_endpoint_serves_the_revision_without_its_other_formats(hub):
    hub.add_model("team/model")
    hub.add_model("team/model", FILES, revision="v2", gated="hf_token")
    job = plan("sunk", "team/model", f"hub.endpoint={hub.env.pop('HF_ENDPOINT')}", "model_revision=v2")
    done, files = caching.model(job, hub, HF_TOKEN="hf_token")
    assert files == KEPT, done.stderr


@pytest.mark.parametrize(
    ("model", "setting", "token", "said"),
    [
        ("team/adapter", "", "", "team/adapter has no config.json"),
        ("team/absent", "", "", "RepositoryNotFoundError: 401"),
        ("team/absent", "", "hf_other", "RepositoryNotFoundError: 404"),
        ("team/gated", "", "", "GatedRepoError: 401"),
        ("team/gated", "", "hf_other", "GatedRepoError: 403"),
        ("team/gated", "v9", "hf_token", "RevisionNotFoundError: 404"),
    ],
)
def test_a_model_that_cannot_be_had_fails_with_the_reason(hub, model, setting, token, said):
    hub.add_model("team/adapter", {"adapter_config.json": b"{}"})
    hub.add_model("team/gated", gated="hf_token")
    done, _ = caching.model(plan("sunk", model, f'model_revision="{setting}"'), hub, HF_TOKEN=token)
    assert done.returncode == 1 and said in done.stderr


def test_modelscope_is_installed_where_the_image_lacks_it_and_takes_its_own_default_branch(hub):
    hub.add_model("team/model", FILES)
    done, files = caching.model(plan("ascend", "team/model"), hub, "verl-0.5")
    assert files == KEPT, done.stderr
    assert all(asked.path.startswith("/api/v1/") for asked in hub.requests())


@pytest.mark.parametrize(("token", "wanted"), [("ms_token", KEPT), ("", {})])
def test_a_download_from_modelscope_fails_if_it_is_refused_a_file(hub, token, wanted):
    hub.add_model("team/model", FILES, revision="v2", gated="ms_token")
    done, files = caching.model(plan("ascend", "team/model", "model_revision=v2"), hub, MODELSCOPE_API_TOKEN=token)
    assert (files, done.returncode == 0) == (wanted, bool(token)), done.stderr
    assert token or "403" in done.stderr
