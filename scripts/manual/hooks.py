"""MkDocs hooks that add the repository's top-level pages to the site, so that one link works in both."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
OUTSIDE_DOCS = ("README.md", "CONTRIBUTING.md", "CHANGELOG.md", "LICENSE", "examples/grpo-qwen3-8b.sunk.sbatch")
_RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:|/)[^)#\s]+")


def on_files(files, config):
    for name in OUTSIDE_DOCS:
        files.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))
    return files


def on_page_markdown(markdown, page, config, files):
    """Links are written for the repository. On the site, docs/ and the top level are one folder."""
    on_site = posixpath.dirname(page.file.src_uri) or "."
    in_repository = on_site if page.file.src_uri in OUTSIDE_DOCS else f"docs/{on_site}"

    def moved(link):
        target = posixpath.normpath(f"{in_repository}/{link[0]}")
        if not (ROOT / target).exists():  # It could still match a page of the site, so spoil it for MkDocs to report.
            return f"not-in-the-repository/{target}"
        return posixpath.relpath(target.removeprefix("docs/"), on_site)

    return _RELATIVE_LINK.sub(moved, markdown)
