"""Turn data into a trainer's parquet files: dataset.py RECIPE SOURCE… FOLDER."""

import hashlib
import json
import math
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets

GSM8K = "openai/gsm8k"
SUFFIX = 'Let\'s think step by step and output the final answer after "####".'
Spec = dict[str, Any]


def undecoded(rows: Any) -> Any:
    """Images stay the bytes that verl reads."""
    return rows.with_format("arrow")[:].to_pylist() if "images" in rows.column_names else rows


def read(files: list[Path], spec: Spec) -> Any:
    if files[0].suffix != ".parquet":
        from own_rows import read_text

        return [row for file in files for row in read_text(file, spec)]
    # datasets takes a path for a pattern, so each file is opened through a link with a plain name.
    links = [Path(tempfile.mkdtemp(), "data.parquet") for _ in files]
    for link, file in zip(links, files, strict=True):
        link.symlink_to(file)
    return undecoded(datasets.load_dataset("parquet", data_files=list(map(str, links)), split="train"))


def from_hub(source: str, spec: Spec) -> Any:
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


def load(source: str, spec: Spec, names: list[str]) -> Any:
    """The first of these splits that the source has, or None. A single file is the split "train"."""
    path = Path(source)
    if source == "generated":
        from word_problems import generate

        return generate("train", 2000) if names[0] == "train" else generate("test", 200)
    if not path.is_absolute():
        found = from_hub(source, spec)
        return next((undecoded(found[name]) for name in names if name in found), None)
    if path.is_file():
        return read([path], spec) if "train" in names else None
    folder = path / spec.get("config", "main" if (path / "socratic").is_dir() else "")
    folder = folder if folder.is_dir() else path
    for name in names:
        for kind in ("parquet", "jsonl", "json", "csv", "tsv"):
            if files := sorted([*folder.glob(f"{name}.{kind}"), *folder.glob(f"{name}[.-]*.{kind}")]):
                return read(files, spec)
    return None


def splits(source: str, test_source: str, spec: Spec) -> dict[str, tuple[Any, list[int]]]:
    """For train and test: the rows, and which of them to take."""
    first = spec.get("train_split", "train")
    tests = [spec["test_split"]] if "test_split" in spec else ["test", "validation", *["train"] * bool(test_source)]
    train = load(source, spec, [first])
    if not train:
        sys.exit(f"{source} has no rows in a split or file named {first}")
    # Another hub data set need not have the config and revision of the first.
    borrowed = test_source and source[0] != "/" and source != "generated"
    test = load(test_source or source, spec | {"borrowed": borrowed}, tests)
    if test:
        return {"train": (train, list(range(len(train)))), "test": (test, list(range(len(test))))}
    if test_source or "test_split" in spec:
        sys.exit(f"{test_source or source} has no rows in a split or file named {' or '.join(tests)}")
    share = spec.get("held_out", 0.05)
    count = math.ceil(share if share >= 1 else round(share * len(train), 6))
    if count >= len(train):
        sys.exit(f"{source} has {len(train)} row(s), too few to hold out {count} (data.held_out)")
    # By a hash of each row, so that adding or deleting some rows does not turn many trained ones into test rows.
    texts = (json.dumps([spec.get("seed", 0), row], sort_keys=True, default=str) for row in train)
    hashes = [hashlib.sha256(text.encode()).digest() for text in texts]
    deck = sorted(range(len(train)), key=hashes.__getitem__)
    return {"train": (train, sorted(deck[count:])), "test": (train, sorted(deck[:count]))}


def gsm8k(row: Spec, spec: Spec, where: str) -> Spec:
    truth = re.findall(r"#### (-?[0-9.,]+)", row["answer"])[0].replace(",", "")
    return {
        "data_source": GSM8K,
        "prompt": [{"role": "user", "content": f"{row['question']} {SUFFIX}"}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": truth},
        "extra_info": dict(row),
    }


def main(recipe: Spec, paths: list[str], folder: Path) -> None:
    datasets.disable_progress_bars()
    convert, table = gsm8k, datasets.Dataset.from_list
    if Path(__file__).with_name("own_rows.py").exists():
        from own_rows import convert, table
    found: dict[str, list[Spec]] = {"train": [], "test": []}
    for spec in recipe["sources"]:
        source, test_source = paths.pop(0), paths.pop(0) if "test_source" in spec else ""
        for split, (rows, taken) in splits(source, test_source, spec).items():
            origin = test_source if test_source and split == "test" else source
            for number in taken[: spec.get(f"max_{split}_rows")]:
                row = convert(given := rows[number], spec, f"{origin}, row {number + 1} of {split}")
                if row is not given:
                    row["extra_info"] |= {"split": split, "index": len(found[split])}
                if recipe.get("layout") == "skyrl" and "reward_spec" not in row:
                    truth = row.pop("reward_model")["ground_truth"]
                    row |= {"env_class": "gsm8k", "reward_spec": {"method": "rule", "ground_truth": truth}}
                found[split].append(row)
    folder.mkdir()
    for split, rows in found.items():
        name = "validation" if (split, recipe.get("layout")) == ("test", "skyrl") else split
        table(rows).to_parquet(folder / f"{name}.parquet")
        print(f"{name}.parquet: {len(rows)} rows")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:-1], Path(sys.argv[-1]))
