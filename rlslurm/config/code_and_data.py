"""The [code] and [data] tables of a job."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from rlslurm.config.table import Amount, Count, Table


class Code(Table, frozen=True):
    reward: str = ""
    """A reward function: `"FILE.py"` for its `compute_score`, or `"FILE.py:NAME"`."""
    reward_kwargs: dict[str, Any] = {}
    """More arguments for the reward function."""
    paths: list[str] = []
    """More files and folders for the snapshot and `PYTHONPATH`."""
    verl: str = ""
    """A checkout of a fork of verl."""
    verl_version: str = ""
    """The fork's version, if it is not the site's."""
    pip: list[str] = []
    """Requirements to install over the image, once."""


class DataSource(Table, frozen=True):
    source: str = ""
    """A hub id, a folder, a file or `"generated"`."""
    test_source: str = ""
    """Another source for the test rows. A single file is taken whole."""
    config: str = ""
    """A hub data set's config (by default its own, and `main` for GSM8K), or a subfolder of a folder."""
    revision: str = ""
    """A hub data set's branch, tag or commit: by default `main`."""
    train_split: str = ""
    """Another name for the split or the files of the training rows."""
    test_split: str = ""
    """The same for the test rows. `"none"` leaves the source's own test rows unread."""
    name: str = ""
    """verl's `data_source`, which labels validation metrics and, without `code.reward`, picks one of verl's rewards.
    With `answer` it defaults to the hub id or the file's name, and otherwise to `openai/gsm8k`."""
    prompt: str = ""
    """A template for the user's message, or a column's name: by default `{question}` and GSM8K's instruction."""
    system: str = ""
    """A template for a system message."""
    response: str = ""
    """For fine-tuning, a template or a column for the assistant's message: by default the column `response`,
    `completion` or `answer`."""
    messages: str = ""
    """For fine-tuning, the column that holds a whole conversation: by default `messages`, if the rows have it."""
    answer: str | None = None
    """The column for the reward's `ground_truth`, or `""` for none. By default, the number after `####` in `answer`."""
    answer_pattern: str = ""
    """A regular expression. The ground truth is its last match in the answer, or the group in that match."""
    extract: Literal["", "boxed", "gsm8k"] = ""
    """How to take the ground truth out of the answer, in place of `answer_pattern`."""
    reference: str = ""
    """For `preview`, a template for a response that deserves the full reward: by default the answer's column."""
    quoted: bool | None = None
    """Whether the cells of a CSV or TSV file are quoted as in CSV. By default the file shows it."""
    held_out: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    """Without test rows: the share of the prompts to set apart, or from 1 up their number. By default 0.05."""
    seed: Amount | None = None
    """The seed that chooses the held-out prompts: by default 0."""
    max_train_rows: Count | None = None
    """Keep only this many training rows of each source, from its start."""
    max_test_rows: Count | None = None
    """The same for the test rows."""


class Validation(DataSource, frozen=True):
    scorer: str = ""
    """The `data_source` that the reward gets for this set."""


class Data(DataSource, frozen=True):
    more: Annotated[list[DataSource], Meta(max_length=100)] = []
    """A further source to train on."""
    validation: Annotated[list[Validation], Meta(max_length=100)] = []
    """A set to validate on, and never to train on. Keys that concern only training rows do not apply."""
    allow_overlap: bool = False
    """Let a prompt be both trained and validated on, in any source."""
