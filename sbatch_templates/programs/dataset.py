"""Turn data into a trainer's parquet files: dataset.py RECIPE SOURCE… FOLDER."""

import json
import sys
from pathlib import Path

from converter.split import Split
from converter.table import Table

recipe, folder = json.loads(sys.argv[1]), Path(sys.argv[-1])
folder.mkdir()
test = "validation" if recipe.get("layout") == "skyrl" else "test"
tables = {"train": Table(folder / "train.parquet"), "test": Table(folder / f"{test}.parquet")}
for name, row in (split := Split(recipe, sys.argv[2:-1])).rows():
    tables[name].add(row)
print(*split.notes, sep="\n")
for table in tables.values():
    table.write()
