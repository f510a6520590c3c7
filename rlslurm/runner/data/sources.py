"""Read the rows of a file, a folder or a hub's data set, a few at a time."""

import importlib
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .mapping import Row, Rows

Reader = Callable[[], Rows]
READERS = {".parquet": "arrow", ".csv": "sheet", ".tsv": "sheet"} | dict.fromkeys(
    (".json", ".jsonl", ".ndjson"), "objects"
)


def read(files: list[Path], spec: Row) -> Rows:
    """The loaders of `datasets` guess types, and would turn the answer 007 into 7."""
    for file in files:
        if not (reader := READERS.get(file.suffix.lower())):
            sys.exit(f"{file} is not a .parquet, .jsonl, .json, .csv or .tsv file")
        try:
            yield from importlib.import_module(f".{reader}", __package__).read(file, spec)
        except UnicodeError as error:
            sys.exit(f"{file} is not UTF-8 text ({error}); save it as UTF-8")
        except (OSError, ValueError, ImportError) as error:
            sys.exit(f"{file} cannot be read as {file.suffix[1:]}: {error}")


def data_files(path: Path, spec: Row) -> list[Path]:
    """The file itself, or those of a folder."""
    if not path.is_dir():
        return [path]
    folder = path / spec.get("config", "main" if (path / "socratic").is_dir() else "")
    return sorted(
        file for file in (folder if folder.is_dir() else path).glob("[!.]*") if file.suffix.lower() in READERS
    )


def of_split(files: list[Path], name: str) -> list[Path]:
    """One file, or several parts. A copy or an older version among them would be trained on too."""
    found = [file for file in files if re.match(rf"(?i){re.escape(name)}([.-]|_?\d)", file.name)]
    parts = {file.stem[len(name) :].lower() for file in found}
    numbered = {bool(re.fullmatch(r"[._-]?\d+(-of-\d+.*)?", part)) for part in parts}
    totals = {total for part in parts for total in re.findall(r"-of-(\d+)", part)}
    versions = any(re.fullmatch(r"([._-](v\d+|old|new|bak|backup|copy|orig|final))?", part) for part in parts)
    if len(found) > 1 and (versions or len(parts) < len(found) or len(numbered) > 1 or len(totals) > 1):
        sys.exit(f"{listed(found)} could each be the {name} rows: move the others away, or name one file as the source")
    return found


def listed(files: list[Path]) -> str:
    more = f" and {len(files) - 5:,} more" if files[5:] else ""
    return f"{files[0].parent}/{', '.join(file.name for file in files[:5])}{more}"


def find(source: str, spec: Row, names: list[str], seen: dict[Path, bool]) -> tuple[str, Reader] | None:
    """The first of these splits that the source has, and what to call it. A single file is the split "train".

    `seen` gets each file that the source has, and whether it is read.
    """
    if source == "generated":
        from .word_problems import generate

        rows = generate("train", 2000) if names[0] == "train" else generate("test", 200)
        return source, lambda: ((source, row) for row in rows)
    if not (path := Path(source)).is_absolute():
        from .arrow import from_hub, numbered

        splits = from_hub(source, spec)
        name = next((name for name in names if name in splits), "")
        place = f"{source}, split {name}"
        return (place, lambda: numbered(place, splits[name].with_format("arrow").iter(128))) if name else None
    files = data_files(path, spec)
    seen |= {file: seen.get(file, False) for file in files}
    for name in names:
        if found := of_split(files, name) if path.is_dir() else files * (name == "train"):
            seen |= dict.fromkeys(found, True)
            return listed(found), partial(read, found, spec)
    return None
