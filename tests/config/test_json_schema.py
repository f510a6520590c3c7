"""The JSON Schema agrees with rlslurm's own reading of a file."""

import json

import msgspec
import pytest
from jsonschema import Draft7Validator

from rlslurm.config import keys, layers
from rlslurm.config.lookup import JOB, SITE
from rlslurm.errors import InputError
from tests.support import cli


def validator(kind):
    schema = json.loads(cli("schema", kind.noun).stdout)
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


@pytest.mark.parametrize("kind", [SITE, JOB], ids=["site", "job"])
def test_built_in_files_pass_and_no_table_takes_an_unknown_key(kind):
    schema, files = validator(kind), list(kind.built_ins.glob("*.toml"))
    assert files
    for file in files:
        schema.validate(layers.read(file))
    tables = {name.rpartition(".")[0] for name in keys.names(kind.schema)}
    for table in tables:
        schema.validate(msgspec.toml.decode(f"[{table}]" if table else ""))
        assert not schema.is_valid(msgspec.toml.decode(f"{table}.unknown = 1".lstrip(".")))


@pytest.mark.parametrize(
    ("kind", "text", "valid"),
    [
        (JOB, 'extends = "grpo-qwen3-8b"\ntime = 90', True),
        (JOB, '[overrides]\na.b = [1]\n"+c.d" = "x"\n[env]\nA = 1\nB = true', True),
        (JOB, 'nodes = "2"', False),
        (JOB, "nodes = 0", False),
        (JOB, 'workload = "verll"', False),
        (JOB, 'env."A B" = "x"', False),
        (JOB, 'slurm.partition = "x"', False),
        (SITE, "slurm.account = 1234\nimages.verl.tag = 'x'\nimages.verl.args.N = 4", True),
        (SITE, "images.verll.tag = 'x'", False),
        (SITE, "images.verl.tags = 'x'", False),
        (SITE, "node.accelerator = 'tpu'", False),
        (SITE, "container.runtime = 'lxc'", False),
        (SITE, "scheduler = 'pbs'", False),
    ],
)
def test_the_schema_and_the_reader_agree(kind, text, valid):
    table = msgspec.toml.decode(text)
    assert validator(kind).is_valid(table) == valid
    if valid:
        keys.flatten(kind.schema, table, "test")
    else:
        with pytest.raises(InputError):
            keys.flatten(kind.schema, table, "test")
