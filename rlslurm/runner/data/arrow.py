"""Read parquet files and the hub's data sets."""

import re
import sys
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from .mapping import GSM8K, Row, Rows


def _with_floats_as(kind: Any, new: Any) -> Any:
    if isinstance(kind, pa.StructType):
        return pa.struct([field.with_type(_with_floats_as(field.type, new)) for field in kind])
    if isinstance(kind, (pa.ListType, pa.LargeListType)):
        return pa.list_(_with_floats_as(kind.value_type, new))
    return new if kind == pa.float32() else kind


def numbered(name: object, batches: Any) -> Rows:
    """A float32 goes through its shortest text, or 0.1 would be 0.10000000149. Images stay bytes."""
    number = 0
    for batch in batches:
        text, wide = (_with_floats_as(pa.struct(batch.schema), new) for new in (pa.string(), pa.float64()))
        for row in (batch if text == wide else batch.cast(pa.schema(text)).cast(pa.schema(wide))).to_pylist():
            yield f"{name}, row {(number := number + 1)}", row


def read(file: Path, spec: Row) -> Rows:
    with ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as parquet:
        yield from numbered(file, parquet.iter_batches(128, use_threads=False))


def from_hub(source: str, spec: Row) -> Any:
    import datasets

    datasets.disable_progress_bars()
    source = GSM8K if source.lower() in ("gsm8k", GSM8K) else source
    config, revision = spec.get("config"), spec.get("revision")
    if spec.get("borrowed"):
        from huggingface_hub import revision_exists

        revision = revision if revision and revision_exists(source, revision, repo_type="dataset") else None
        config = config if config in datasets.get_dataset_config_names(source, revision) else None
    config = config or ("main" if source == GSM8K else None)  # Its card names no default.
    try:
        return datasets.load_dataset(source, config, revision=revision)
    except ValueError as error:
        if choices := re.search(r"(available configs|Available): (.*)", str(error)):
            sys.exit(f"{source} has no {config or 'default'} config: set data.config to one of {choices[2]}")
        raise
