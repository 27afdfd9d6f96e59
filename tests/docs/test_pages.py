"""Keeps the docs in step with each other and with the source."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOCS = sorted(ROOT.glob("docs/*.md"))
PAGES = [
    *DOCS,
    *sorted(ROOT.glob("*.md")),
    *(ROOT / folder / "README.md" for folder in ("examples", "clients/cpp", "tests/null_gpu")),
]
SOURCE = ("service", "engines", "policy", "clients/evenstep_client")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def resolves(folder, link):
    """Anchors are made from headings as GitHub makes them."""
    name, _, anchor = link.partition("#")
    target = folder / name
    if not target.exists() or not anchor:
        return target.exists()
    headings = re.findall(r"^#+ (.+)", prose(target), re.M)
    return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def strings_in(path):
    """Every string literal, with ... for each value that is filled in."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "..." for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value.replace("%s", "...")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    whole = [page.name + link if link.startswith("#") else link for link in links(page)]
    assert [link for link in whole if not resolves(page.parent, link)] == []


def test_pages_named_in_source_and_deployment_files_exist():
    folders = ("service", "engines", "policy", "clients", "scripts", "benchmarks", "deploy", "proto", "tests")
    suffixes = (".py", ".yml", ".yaml", ".json", ".toml", ".xml", ".proto", ".c", ".cc", ".h")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in suffixes]
    files += [ROOT / name for name in ("Makefile", "pyproject.toml", "docker-compose.yml")]
    named = {link for path in files for link in re.findall(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", path.read_text())}
    assert named
    assert [link for link in named if not resolves(ROOT, link)] == []


def test_the_manual_stays_short():
    """A new feature belongs on the page of its topic, unless it is a topic of its own."""
    assert len([ROOT / "README.md", *DOCS]) <= 26


def test_the_readme_lists_every_page():
    listing = (ROOT / "README.md").read_text().partition("\n## Docs\n")[2]
    assert [page.name for page in DOCS if f"](docs/{page.name})" not in listing] == []


def test_troubleshooting_quotes_real_messages():
    quoted = re.findall(r"^### `(.+)`$", prose(ROOT / "docs/troubleshooting.md"), re.M)
    strings = "\n".join(
        text for folder in SOURCE for path in (ROOT / folder).rglob("*.py") for text in strings_in(path)
    )
    assert quoted
    assert [message for message in quoted if message not in strings] == []
