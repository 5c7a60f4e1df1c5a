"""Let the site follow the links that work in a clone: those to the README, the changelog and source files.

MkDocs sees only `docs`. So each file outside it that a page links to becomes a page too, and links are pointed there.
A link to a file that does not exist is left as it is, and fails the build.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
ROOT_PAGES = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md"}
LINK_TARGET = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def address_of(path):
    """Return where the site has this file of the repository."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return ROOT_PAGES.get(path, f"repository/{path.relative_to(ROOT).as_posix()}.md")


def page_for(path):
    """Return Markdown as it is, and any other file as a listing."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    heading = f"---\nsearch: {{exclude: true}}\n---\n# `{path.relative_to(ROOT).as_posix()}`"
    return f"{heading}\n\n````{path.suffix[1:]}\n{text}````\n"


def on_files(files, config):
    outside = set(ROOT_PAGES)
    for page in [*ROOT_PAGES, *DOCS.rglob("*.md")]:
        linked = [(page.parent / target).resolve() for target in LINK_TARGET.findall(page.read_text(encoding="utf-8"))]
        outside.update(path for path in linked if path.is_file() and not path.is_relative_to(DOCS))
    for path in sorted(outside):
        file = File.generated(config, address_of(path), content=page_for(path))
        file.origin = path
        files.append(file)
    return files


def on_page_markdown(markdown, page, **_):
    origin = getattr(page.file, "origin", DOCS / page.file.src_uri)

    def on_the_site(link):
        path = (origin.parent / link[0]).resolve()
        if not path.is_file():
            return link[0]
        return Path(os.path.relpath(address_of(path), Path(page.file.src_uri).parent)).as_posix()

    return LINK_TARGET.sub(on_the_site, markdown) if origin.suffix == ".md" else markdown
