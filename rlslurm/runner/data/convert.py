"""Turn data into a trainer's parquet files. The arguments are the recipe, each source, and the folder to make."""

import json
from pathlib import Path

from rlslurm.runner.data.split import Split
from rlslurm.runner.data.table import Table


def main(recipe_json: str, *paths: str) -> None:
    recipe, folder = json.loads(recipe_json), Path(paths[-1])
    folder.mkdir()
    test = "validation" if recipe.get("layout") == "skyrl" else "test"
    tables = {"train": Table(folder / "train.parquet"), "test": Table(folder / f"{test}.parquet")}
    for name, row in (split := Split(recipe, list(paths[:-1]))).rows():
        tables[name].add(row)
    print(*split.notes, sep="\n")
    for table in tables.values():
        table.write()
