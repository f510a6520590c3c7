"""A small hub for the real clients of Hugging Face and ModelScope, on loopback or on the test cluster.

The fixture `hub` is one on loopback. On the cluster:

    with on_cluster(cluster) as hub:
        hub.add_model("Qwen/Qwen3-8B", folder)
        hub.add_gsm8k(shared("data/gsm8k"))
        user.env |= hub.env
"""

import contextlib
import io
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

SERVER = Path(__file__).with_name("server.py")


class Request(NamedTuple):
    method: str
    host: str
    path: str
    token: str
    status: int


def _parquet(rows):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


def _sums(split, count):
    return [{"question": f"{split}: what is {n} + 1?", "answer": f"{n} + 1.\n#### {n + 1}"} for n in range(count)]


class Hub:
    """Repositories can be added while it runs. Their options are those of `add`."""

    def __init__(self, folder, url):
        self.folder, self.url = folder, url
        self.env = {"HF_ENDPOINT": url, "MODELSCOPE_ENDPOINT": url}
        self.env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}

    def add(self, kind, name, files, revision="main", gated="", stalls=False):
        """`gated` is the one token that may download. If it `stalls`, a download never ends."""
        repository = self.folder / kind / name
        marks = {mark: str(value).encode() for mark, value in {"gated": gated, "stalls": stalls}.items() if value}
        for path, content in ({f"{revision}/{path}": content for path, content in files.items()} | marks).items():
            (repository / path).parent.mkdir(parents=True, exist_ok=True)
            (repository / path).write_bytes(content)
        for path in (self.folder / kind, *(self.folder / kind).rglob("*")):
            path.chmod(0o755)

    def add_model(self, name, files=None, **options):
        """`files` is a folder, or a dict of paths and bytes. By default there is only an empty config.json."""
        if isinstance(top := files, Path):
            files = {str(file.relative_to(top)): file.read_bytes() for file in top.rglob("*") if file.is_file()}
        self.add("models", name, files or {"config.json": b"{}"}, **options)

    def add_dataset(self, name, configs, **options):
        """`configs` is {config: {split: rows}}. Of several, only one that is named "default" is the default."""
        files, listed, described = {}, [], []
        for config, splits in configs.items():
            files |= {f"{config}/{split}-00000-of-00001.parquet": _parquet(rows) for split, rows in splits.items()}
            patterns = [{"split": split, "path": f"{config}/{split}-*"} for split in splits]
            listed.append({"config_name": config, "data_files": patterns})
            sizes = [
                {"name": split, "num_bytes": len(str(rows)), "num_examples": len(rows)}
                for split, rows in splits.items()
            ]
            described.append({"config_name": config, "splits": sizes})
        card = f"---\ndataset_info: {json.dumps(described)}\nconfigs: {json.dumps(listed)}\n---\n# {name}\n"
        self.add("datasets", name, files | {"README.md": card.encode()}, **options)

    def add_gsm8k(self, folder=None, train=16, test=4):
        """With the rows of a folder's train.jsonl and test.jsonl, or else with so many generated ones."""
        main = {split: _sums(split, count) for split, count in {"train": train, "test": test}.items()}
        if folder:
            main = {
                split: list(map(json.loads, (folder / f"{split}.jsonl").read_bytes().splitlines())) for split in main
            }
        socratic = {split: [row | {"answer": f"How? ** {row['answer']}"} for row in main[split]] for split in main}
        self.add_dataset("openai/gsm8k", {"main": main, "socratic": socratic})

    def requests(self):
        log = self.folder / "requests"
        return [Request(*json.loads(line)) for line in log.read_text().splitlines()] if log.exists() else []


@contextlib.contextmanager
def _serving(process, folder):
    with process:
        try:
            assert (url := process.stdout.readline().strip()), "the hub did not start"
            yield Hub(folder, url)
        finally:
            process.kill()


@contextlib.contextmanager
def on_loopback(folder):
    """It is also its clients' proxy, since `datasets` asks hosts other than HF_ENDPOINT too."""
    folder.mkdir(exist_ok=True)
    argv = [sys.executable, SERVER, "127.0.0.1", "0", folder]
    with _serving(subprocess.Popen(argv, stdout=subprocess.PIPE, text=True), folder) as hub:
        proxies = {"http_proxy": hub.url, "https_proxy": hub.url, "no_proxy": ""}
        hub.env |= proxies | {name.upper(): value for name, value in proxies.items()}
        yield hub


def on_cluster(cluster):
    """On the host ctl, as bob, so that it is none of alice's processes."""
    folder = cluster.workdir("hub", "bob")
    process = cluster.popen(["python3", SERVER, "ctl", "0", folder], user="bob", stderr=subprocess.DEVNULL)
    return _serving(process, folder)
