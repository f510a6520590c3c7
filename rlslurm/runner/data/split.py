"""Divide the rows of all sources between training and validation, so that no prompt is in both."""

import math
import sys
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import compress, islice
from pathlib import Path

from .conversations import Conversations
from .mapping import Mapping, Row, Rows, digest, text
from .sources import Reader, find, listed

TESTS = ["test", "validation", "val", "valid", "dev"]


class Split:
    def __init__(self, recipe: Row, paths: list[str]) -> None:
        self.recipe, self.paths = recipe, iter(paths)
        self.notes: list[str] = []
        self.omissions: list[str] = []
        """Those of the notes that say that something was left out."""
        self.files: dict[Path, bool] = {}
        self.tested: set[int] = set()
        self.is_set: dict[str, bool] = {}
        """For each name of scores, whether it is a validation set's, and not that of a source's own test rows."""
        self.counts, self.dropped = Counter[str](), 0

    def _find(self, source: str, spec: Row, names: list[str], needed: object) -> tuple[str, Reader] | None:
        found = find(source, spec, names, self.files)
        if found and next(found[1](), None):
            return found
        if found or needed:
            sys.exit(f"{found[0] if found else source} has no rows in a split or file named {' or '.join(names)}")
        return None

    def _hold_out(self, name: str, read: Reader, mapping: Mapping) -> tuple[Reader, Reader]:
        """The prompts with the lowest hashes, so that other columns, the order and repeats change nothing."""

        def place(row: Row) -> int:
            prompt = text(row) if self.recipe.get("allow_overlap") else next(mapping.hashes(row))
            return digest(f"{mapping.spec.get('seed', 0)} {prompt}")

        mapping.convert(*next(read())[::-1])  # A wrong column would look like too few prompts.
        places = array("Q", (place(row) for _, row in read()))
        piles = [array("Q") for _ in range(256)]  # One set of them all would take ten times the memory.
        for number in places:
            piles[number >> 56].append(number)
        total, share = sum(len(set(pile)) for pile in piles), mapping.spec.get("held_out", 0.05)
        if (count := math.ceil(share if share >= 1 else round(share * total, 6)) or 1) >= total:
            sys.exit(f"{name} has {total} different prompt(s), too few to hold out {count} (data.held_out)")
        last = next(islice((number for pile in piles for number in sorted(set(pile))), count - 1, None))
        return (
            lambda: compress(read(), (number > last for number in places)),
            lambda: compress(read(), (number <= last for number in places)),
        )

    def _parts(self, spec: Row) -> Iterator[tuple[str, str, Reader, Mapping]]:
        kind = Conversations if self.recipe.get("layout") == "messages" else Mapping
        source, mapping = next(self.paths), kind(spec, self.recipe.get("media", {}))
        spec = spec | {"columns": mapping.columns}  # They show which line of a CSV file is its header.
        other, alone = next(self.paths) if "test_source" in spec else "", "label" in spec
        tests = [spec["test_split"]] if "test_split" in spec else TESTS + ["train"] * bool(other or alone)
        train = None if alone else self._find(source, spec, [spec.get("train_split", "train")], True)
        # Another hub data set need not have the config and revision of the first.
        borrowed = {"borrowed": other and source[0] != "/" and source != "generated"}
        needed = other or alone or "test_split" in spec
        test = None if tests == ["none"] else self._find(other or source, spec | borrowed, tests, needed)
        if train and not test and spec.get("held_out") != 0:
            kept, held = self._hold_out(*train, mapping)
            train, test = (train[0], kept), (f"{train[0]}, held out", held)
        yield from ((split, *part, mapping) for split, part in (("train", train), ("test", test)) if part)

    def _take(self, split: str, name: str, read: Reader, mapping: Mapping, scorer: str) -> Rows:
        spec, taken, dropped, empty = mapping.spec, 0, 0, 0
        label = spec.get("label")
        # A file may hold several sets, which have names already.
        names = {str(row.get("data_source")) for _, row in read() if mapping.is_ready(row)} if label else ()
        for where, given in read():
            hashes = [] if self.recipe.get("allow_overlap") else [*mapping.hashes(given)]
            if split == "test":
                self.tested.update(hashes)
            elif not self.tested.isdisjoint(hashes):
                dropped += 1
                continue
            row, ready = mapping.convert(given, where), mapping.is_ready(given)
            if not ready:
                if "extract" in spec and row["reward_model"]["ground_truth"] == "":
                    empty += 1
                    continue
                row["extra_info"] |= {"split": split, "index": self.counts[split]}
            if label:
                own = spec.get("scorer") or (ready and given.get("data_source")) or scorer
                row["extra_info"] = (row.get("extra_info") or {}) | {"rlslurm_scorer": own}
                row |= {"data_source": label} if "name" in spec or len(names) < 2 else {}
            heading = str(row.get("data_source"))
            if split == "test" and self.is_set.setdefault(heading, bool(label)) != bool(label):
                sys.exit(
                    f"a validation set and a source's test rows are both called {heading}, so their scores would be "
                    "mixed: give the set another name, and pick its reward with scorer"
                )
            if self.recipe.get("layout") == "skyrl" and "reward_spec" not in row:
                reward = {"method": "rule", "ground_truth": row.pop("reward_model")["ground_truth"]}
                row = {"env_class": "gsm8k"} | row | {"reward_spec": reward}
            yield split, row
            self.counts[split] += 1
            if (taken := taken + 1) == spec.get(f"max_{split}_rows"):
                break
        self.dropped += dropped
        note = f"{split}: {taken:,} rows from {name}"
        note += f"; {dropped:,} dropped, whose prompts are also in validation" if dropped else ""
        note += f"; {empty:,} left out, whose \\boxed{{}} is empty" if empty else ""
        note += f"; without the columns {sorted(mapping.left_out)}" if mapping.left_out else ""
        self.notes.append(note)
        if dropped or empty or mapping.left_out:
            self.omissions.append(note)

    def rows(self) -> Rows:
        """Each row in the trainer's form, after "test" or "train". The test rows come first."""
        parts = [part for spec in self.recipe["sources"] for part in self._parts(spec)]
        firsts = (mapping.convert(*next(read())[::-1]) for split, _, read, mapping in parts if split == "train")
        scorer = next(firsts, self.recipe).get("data_source", "")
        for part in sorted(parts, key=lambda part: part[0]):
            yield from self._take(*part, scorer)
        if self.dropped and not self.counts["train"]:
            sys.exit(
                f"all {self.dropped:,} training rows have a prompt that is also in validation. "
                "Put data that is only for validation in [[data.validation]], or set data.allow_overlap = true"
            )
        if unread := [file for file, is_read in self.files.items() if not is_read]:
            self.notes.append(f"not read: {listed(unread)}")
            self.omissions.append(self.notes[-1])
