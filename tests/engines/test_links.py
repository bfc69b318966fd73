"""Every relative link in the tracked Markdown files leads to a tracked file, and every #anchor to a heading."""

import re
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from harness import ROOT, require

FENCED = re.compile(r"^ *(`{3,}).*?^ *\1 *$", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"(`+).+?\1")
HEADING = re.compile(r"^#{1,6} +(.+?) *$", re.MULTILINE)
# An inline link or image, the definition of a reference, or an HTML attribute.
LINK = re.compile(r'\]\(<?([^)>\s]+)|^\[[^\]^]+\]: +(\S+)|\b(?:href|src)="([^"]+)"')


def test_every_relative_link_and_anchor_resolves() -> None:
    listing = subprocess.check_output([require("git"), "ls-files", "-z"], cwd=ROOT, text=True)
    root = ROOT.resolve()
    files = {root / name for name in listing.split("\0") if name and (root / name).exists()}
    pages = [file for file in sorted(files) if file.suffix == ".md" and not file.is_relative_to(root / "vendor")]
    assert pages
    problems = [f"{page.relative_to(root)}:{problem}" for page in pages for problem in broken_links(page, files)]
    assert not problems, "\n" + "\n".join(problems)


def test_broken_links_are_found_and_code_is_ignored(tmp_path: Path) -> None:
    page = tmp_path.resolve() / "page.md"
    page.write_text(
        "# `[pools.NAME]`, and [more](page.md)\n## Again\n## Again\n"
        "[a](#poolsname-and-more) [b](page.md#again-1) [c](https://example.com/x) [d](.) `[e](code.md)`\n"
        "```sh\n# Comment\n[f](fenced.md)\n```\n"
        "[g](#comment) ![h](gone.png) [`i`](page.md#again-2)\n"
    )
    assert list(broken_links(page, {page})) == [
        "9: #comment names no heading",
        "9: gone.png is not a tracked file",
        "9: page.md#again-2 names no heading",
    ]


def broken_links(page: Path, files: set[Path]) -> Iterator[str]:
    for number, line in enumerate(prose(page).splitlines(), start=1):
        for match in LINK.finditer(CODE.sub("code", line)):
            link = next(filter(None, match.groups()))
            url = urlsplit(link)
            if url.scheme or url.netloc:
                continue
            target = (page.parent / unquote(url.path)).resolve() if url.path else page
            if target not in files and not any(file.is_relative_to(target) for file in files):
                yield f"{number}: {link} is not a tracked file"
            elif url.fragment and target.suffix == ".md" and unquote(url.fragment) not in anchors(target):
                yield f"{number}: {link} names no heading"


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives a page's headings."""
    seen: Counter[str] = Counter()
    found = set()
    for heading in HEADING.findall(prose(page)):
        text = re.sub(r"\]\([^)]*\)", "", heading)
        slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
        found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return found


def prose(page: Path) -> str:
    """The page with empty lines in place of its fenced blocks."""
    return FENCED.sub(lambda block: "\n" * block[0].count("\n"), page.read_text())
