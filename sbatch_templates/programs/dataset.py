"""Turn questions and answers in GSM8K's form into a trainer's parquet files: dataset.py SOURCE RECIPE FOLDER."""

import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets

SUFFIX = 'Let\'s think step by step and output the final answer after "####".'
READERS = {".parquet": "parquet", ".jsonl": "json", ".json": "json", ".csv": "csv"}


def read(files: list[Path]) -> Any:
    # datasets takes a path for a pattern, so each file is opened through a link with a plain name.
    links = [Path(tempfile.mkdtemp(), "data" + file.suffix) for file in files]
    for link, file in zip(links, files, strict=True):
        link.symlink_to(file)
    return datasets.load_dataset(READERS[files[0].suffix], data_files=list(map(str, links)), split="train")


def load(source: str, recipe: dict[str, Any]) -> dict[str, Any]:
    """The training rows, and the test rows if the source sets any apart."""
    path = Path(source)
    if source == "generated":
        from word_problems import generate

        return {name: datasets.Dataset.from_list(generate(name, n)) for name, n in (("train", 2000), ("test", 200))}
    if not path.is_absolute():
        found = datasets.load_dataset(source, recipe["config"] or None, revision=recipe["revision"] or None)
        return {"train": found["train"], "test": found.get("test", found.get("validation"))}
    if path.is_file() and path.suffix in READERS:
        return {"train": read([path]), "test": None}
    folder = path / recipe["config"] if (path / recipe["config"]).is_dir() else path
    files = {
        split: sorted(file for name in names for file in folder.glob(f"{name}[.-]*") if file.suffix in READERS)
        for split, names in (("train", ["train"]), ("test", ["test", "validation"]))
    }
    if not files["train"]:
        sys.exit(f"{source} is not a {', '.join(READERS)} file, nor a folder with a train file of such a kind")
    return {
        split: read([file for file in found if file.suffix == found[0].suffix]) if found else None
        for split, found in files.items()
    }


def convert(row: dict[str, Any], index: int, split: str) -> dict[str, Any]:
    question, answer = row.get("question"), str(row.get("answer"))
    truth = re.search(r"#### (-?[0-9.,]+)", answer)
    if not question or not truth:
        sys.exit(f"row {index + 1} of {split} needs a question, and an answer that ends in '#### NUMBER': {row!r:.300}")
    return {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": f"{question} {SUFFIX}"}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": truth[1].replace(",", "")},
        "extra_info": {"split": split, "index": index, "answer": answer, "question": question},
    }


def for_skyrl(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "env_class": "gsm8k",
        "reward_spec": {"method": "rule", "ground_truth": row["reward_model"]["ground_truth"]},
    }


def main(source: str, recipe: dict[str, Any], folder: Path) -> None:
    datasets.disable_progress_bars()
    splits = load(source, recipe)
    if splits["test"] is None:
        splits = splits["train"].train_test_split(test_size=0.05, seed=0)
    folder.mkdir()
    for split, rows in splits.items():
        rows = rows.select(range(min(len(rows), recipe[f"max_{split}_rows"] or len(rows))))
        if "prompt" not in rows.column_names or not {"reward_model", "reward_spec"} & set(rows.column_names):
            rows = rows.map(convert, with_indices=True, fn_kwargs={"split": split}, remove_columns=rows.column_names)
        if recipe.get("layout") == "skyrl":
            rows = rows if "reward_spec" in rows.column_names else rows.map(for_skyrl, remove_columns="reward_model")
            split = split.replace("test", "validation")
        rows.to_parquet(folder / f"{split}.parquet")
        print(f"{split}.parquet: {len(rows)} rows")


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3]))
