"""Record the installed verl's entry points and config files, for `rlslurm check`."""

import collections
import functools
import importlib.util
import json
import math
import os
import re
import sys
from pathlib import Path
from typing import Any

from rlslurm.workloads.verl.node import entry

FOLDERS = ("verl", "recipe", "examples")
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1 << 20, 100_000, 100


@functools.cache
def _loader() -> Any:
    import yaml

    base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

    def construct_mapping(self: Any, node: Any, deep: bool = False) -> Any:
        names = collections.Counter(key.value for key, _ in node.value if key.tag.endswith(":str"))
        for name in (name for name, times in names.items() if times > 1):
            raise ValueError(f"the table at line {node.start_mark.line + 1} has the key {name} twice")
        return base.construct_mapping(self, node, deep)

    loader: Any = type("Loader", (base,), {"construct_mapping": construct_mapping})
    # OmegaConf reads 1e-6 as a number, and YAML 1.1 does not.
    exponent = re.compile(r"[-+]?\d[\d_]*(\.[\d_]*)?[eE][-+]?\d+$")
    loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, list("-+0123456789"))
    return loader


def document(file: Path) -> dict[str, Any]:
    """A config file as JSON can hold it, with its `@package` line as a key. It raises ValueError for a bad one."""
    import yaml

    budget = iter(range(MAX_VALUES))  # Aliases can make a small file stand for a huge one.

    def plain(value: Any) -> Any:
        if next(budget, None) is None:
            raise ValueError(f"it has more than {MAX_VALUES:,} values")
        if isinstance(value, dict):
            # A class's name is no setting, and these names would be a fifth of the record.
            return {str(key): "" if key == "_target_" else plain(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [plain(inner) for inner in value]
        is_json = value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
        return value if is_json else str(value)

    if file.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MB")
    text = file.read_text(encoding="utf-8")
    if pasted := re.search(r"^[ \w.-]*:?\xa0", text, re.MULTILINE):  # YAML would take it for part of a key or a value.
        raise ValueError(f"line {len(text[: pasted.end()].splitlines())} has a no-break space")
    try:
        depth = 0
        for event in yaml.parse(text, _loader()):  # The loader recurses in C, where too deep a file would crash it.
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise ValueError(f"it nests more than {MAX_DEPTH} deep")
        found = plain(yaml.load(text, _loader()) or {})
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(" ".join(str(error).replace('in "<unicode string>", ', "in ").split())) from None
    if not isinstance(found, dict):
        raise ValueError("it is not a table of keys")
    # Hydra reads this line only if nothing comes before it.
    header = re.match(r"\s*#\s*@package +(\S+)", text)
    return found | ({"@package": header[1]} if header else {})


def describe(checkout: Path) -> dict[str, Any]:
    """`checkout` holds the package. In an installed wheel that is all there is of verl."""
    is_checkout = (checkout / "setup.py").exists()
    files, entries = {}, {}
    for top in FOLDERS if is_checkout else FOLDERS[:1]:
        for file in sorted(file for suffix in ("py", "yaml") for file in (checkout / top).rglob(f"*.{suffix}")):
            name = str(file.relative_to(checkout))
            try:
                if file.suffix == ".py":
                    entries[name] = entry.declared(file.read_text(encoding="utf-8"))
                elif not file.name.startswith("_generated"):
                    files[name.removesuffix(".yaml")] = document(file)
            except (OSError, ValueError):
                continue
    version = (checkout / "verl/version/version").read_text().strip()
    return {"version": version, "entries": {name: found for name, found in entries.items() if found}, "files": files}


def main(path: str) -> None:
    spec = importlib.util.find_spec("verl")  # Importing it would load torch.
    if not spec or not spec.origin:
        sys.exit("verl is not installed")
    file, package = Path(path), Path(spec.origin).parent
    config = package / "trainer/config/ppo_trainer.yaml"
    stamp = {"file": str(config), "changed": int(config.stat().st_mtime)}
    if not file.exists() or json.loads(file.read_text()).get("stamp") != stamp:
        partial = Path(f"{file}.{os.urandom(4).hex()}")
        partial.write_text(json.dumps(describe(package.parent) | {"stamp": stamp}))
        partial.replace(file)
