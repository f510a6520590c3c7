"""Turn a data set into test.parquet alone: eval_rows.py SPEC SOURCE FOLDER. It needs no training split."""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
from dataset import load
from own_rows import convert, table


def main(spec: dict[str, Any], source: str, folder: Path) -> None:
    datasets.disable_progress_bars()
    names = [spec["test_split"]] if "test_split" in spec else ["test", "validation", "train"]
    if not (rows := load(source, spec, names)):
        sys.exit(f"{source} has no rows in a split or file named {' or '.join(names)}")
    found = []
    for index in range(min(len(rows), spec.get("max_test_rows", len(rows)))):
        found.append(row := convert(given := rows[index], spec, f"{source}, row {index + 1}"))
        if row is not given:
            row["extra_info"] |= {"split": "test", "index": index}
    folder.mkdir()
    table(found).to_parquet(folder / "test.parquet")
    print(f"test.parquet: {len(found)} rows")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
