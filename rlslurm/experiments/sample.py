"""Convert data as a job does, but write only the first rows of each source."""

import json
from collections import Counter
from pathlib import Path

from rlslurm.runner.data.split import Split
from rlslurm.runner.data.table import Table


def main(recipe_json: str, *paths: str) -> None:
    recipe, folder = json.loads(recipe_json), Path(paths[-1])
    folder.mkdir()
    tables = {name: Table(folder / f"{name}.parquet") for name in ("train", "test")}
    counts = {name: Counter[str]() for name in tables}
    for name, row in (split := Split(recipe, list(paths[:-1]))).rows():
        source = str(row.get("data_source", ""))
        counts[name][source] += 1
        if counts[name][source] <= recipe["sample"]:
            tables[name].add(row)
    for table in tables.values():
        table.write()
    (folder / "summary.json").write_text(json.dumps({"counts": counts, "notes": split.notes, "dropped": split.dropped}))
