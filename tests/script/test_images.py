"""How an image is named, what its cache key covers, and that vendors stay out of the Python."""

import ast
import re

import pytest

from rlslurm import assets
from rlslurm.config.settings import Request
from rlslurm.errors import InputError
from rlslurm.runs.inputs import locate
from rlslurm.script.plan import make_plan
from rlslurm.script.render import render
from tests.support import ROOT, write

DIGEST = "sha256:" + "ab" * 32


def plan(site, *settings):
    return make_plan(Request(site, "grpo-qwen3-0.6b", settings))


def found(project, site, *settings):
    return locate(render(plan(site, *settings)), project)


@pytest.mark.parametrize(
    ("given", "mirror", "wanted"),
    [
        ("ubuntu", "", "ubuntu"),
        ("docker://quay.io#ascend/verl:1", "", "quay.io/ascend/verl:1"),
        ("localhost:5000/a/b:c", "", "localhost:5000/a/b:c"),
        (f"team/x:1@{DIGEST}", "", f"team/x@{DIGEST}"),
        ("ubuntu:24.04", "https://m.example/", "m.example/library/ubuntu:24.04"),
        ("docker.io/ubuntu:24.04", "m.example", "m.example/library/ubuntu:24.04"),
        ("quay.io/busybox", "m.example", "m.example/busybox"),
        ("quay.io/ascend/verl:1", "m.example:5000/quay", "m.example:5000/quay/ascend/verl:1"),
    ],
)
def test_a_reference_is_put_in_dockers_form_behind_the_mirror(given, mirror, wanted):
    variables = plan("ascend", f"images.verl.reference={given}", f"container.mirror={mirror}").variables
    assert variables["IMAGE_REFERENCE"] == wanted


def test_the_hardware_chooses_ascends_image_and_an_explicit_tag_wins():
    assert "-910b-" in plan("ascend").variables["IMAGE_REFERENCE"]
    assert "-a3-" in plan("ascend-a3").variables["IMAGE_REFERENCE"]
    assert plan("ascend-a3", "images.verl.tag=mine").variables["IMAGE_REFERENCE"] == "quay.io/ascend/verl:mine"


@pytest.mark.parametrize(
    ("site", "setting", "message"),
    [
        ("ascend", "images.verl.reference=/images/verl.sif", "a path goes in `file`"),
        ("ascend", "images.verl.reference=verl.tar", "a path goes in `file`"),
        ("ascend", "images.verl.reference=two words", "is not an image reference"),
        ("ascend", "images.verl.tag=a/b", "with tag 'a/b'"),
        ("ascend", "container.mirror=two words", "container.mirror"),
        ("rocm", "images.verl.commit=release/0.9.0.amd0", "git ls-remote https://github.com/verl-project/verl.git"),
        ("rocm", "images.verl.dockerfile=/etc/Dockerfile", "inside the repository"),
        ("rocm", "images.verl.context=../..", "inside the repository"),
    ],
)
def test_a_bad_image_is_refused_with_its_fix(site, setting, message):
    with pytest.raises(InputError, match=re.escape(message)):
        plan(site, setting)


def test_whatever_shapes_an_image_changes_its_place_in_the_cache(project):
    changes = ["commit=abcdef0", "dockerfile=Other", "context=docker", "args.VERL_TAG=x", 'setup=["true"]']
    places = [found(project, "rocm", f"images.verl.{change}").image for change in changes]
    same = found(project, "rocm").image
    assert len({same, *places}) == len(changes) + 1
    assert found(project, "rocm", 'images.verl.activate=["true"]', "container.runtime=podman").image == same


def test_a_file_is_used_in_place_until_set_up_makes_a_copy_that_follows_it(project):
    file, setup = write(project / "base.sif", "one"), 'images.verl.setup=["true"]'
    assert found(project, "apptainer", "images.verl.file=base.sif").image == file
    before = found(project, "apptainer", "images.verl.file=base.sif", setup).image
    file.write_text("another")
    assert found(project, "apptainer", "images.verl.file=base.sif", setup).image not in (before, file)
    assert found(project, "apptainer", "images.verl.file=gone.sif").errors == ["the image gone.sif does not exist"]


def conditions(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.If | ast.IfExp | ast.While):
            yield node.test
        elif isinstance(node, ast.Compare | ast.MatchValue):
            yield node


def test_no_python_names_a_vendor_in_a_condition():
    names = {*assets.axis("accelerators"), "amd", "huawei"} - {"cpu"}
    files = [*ROOT.glob("rlslurm/**/*.py"), *ROOT.glob("sbatch_templates/**/*.py")]
    assert len(files) > 50
    assert not {
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in files
        for condition in conditions(path)
        for node in ast.walk(condition)
        if isinstance(node, ast.Constant) and node.value in names
    }
