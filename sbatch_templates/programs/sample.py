"""Convert data as dataset.py does, but write only the first rows of each source: sample.py RECIPE SOURCE… FOLDER."""

import json
import sys
from collections import Counter
from pathlib import Path

from converter.split import Split
from converter.table import Table

recipe, folder = json.loads(sys.argv[1]), Path(sys.argv[-1])
folder.mkdir()
tables = {name: Table(folder / f"{name}.parquet") for name in ("train", "test")}
counts = {name: Counter[str]() for name in tables}
for name, row in (split := Split(recipe, sys.argv[2:-1])).rows():
    source = str(row.get("data_source", ""))
    counts[name][source] += 1
    if counts[name][source] <= recipe["sample"]:
        tables[name].add(row)
for table in tables.values():
    table.write()
(folder / "summary.json").write_text(json.dumps({"counts": counts, "notes": split.notes, "dropped": split.dropped}))
