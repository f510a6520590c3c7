"""The [code] and [data] tables of a job."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from rlslurm.config.table import Amount, Count, Table


class Code(Table, frozen=True):
    reward: str = ""
    reward_kwargs: dict[str, Any] = {}
    paths: list[str] = []
    verl: str = ""
    verl_version: str = ""
    pip: list[str] = []


class DataSource(Table, frozen=True):
    source: str = ""
    test_source: str = ""
    config: str = ""
    revision: str = ""
    train_split: str = ""
    test_split: str = ""
    name: str = ""
    prompt: str = ""
    system: str = ""
    answer: str | None = None
    answer_pattern: str = ""
    extract: Literal["", "boxed", "gsm8k"] = ""
    reference: str = ""
    quoted: bool | None = None
    held_out: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    seed: Amount | None = None
    max_train_rows: Count | None = None
    max_test_rows: Count | None = None


class Validation(DataSource, frozen=True):
    scorer: str = ""


class Data(DataSource, frozen=True):
    more: Annotated[list[DataSource], Meta(max_length=100)] = []
    validation: Annotated[list[Validation], Meta(max_length=100)] = []
    allow_overlap: bool = False
