import re
from dataclasses import fields
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from corrsteer.registry.serving_config import ServingConfig
from corrsteer.utils.privacy import TELEMETRY_OPT_OUT
from docs.generate_pages import GENERATORS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def parse_page(path):
    return MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))


def list_anchors(path):
    """Return the anchor that GitHub generates for each heading."""
    tokens = parse_page(path)
    headings = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def find_broken_links(path):
    tokens = [child for token in parse_page(path) for child in token.children or ()]
    links = filter(None, (token.attrGet("href") or token.attrGet("src") for token in tokens))
    broken_links = []
    for link in (link for link in links if "://" not in link):
        relative_path, _, anchor = link.partition("#")
        target = path.parent / relative_path if relative_path else path
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("generator", GENERATORS, ids=lambda module: module.PAGE_PATH.name)
def test_generated_page_matches_code(generator):
    page = generator.PAGE_PATH.read_text(encoding="utf-8")
    assert page == generator.render_page(), "Run `make format`."


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_relative_links_and_anchors_resolve(path):
    assert find_broken_links(path) == []


def test_link_check_reports_missing_files_and_anchors(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("# `a.b`, c\n[x](#ab-c) [x](page.md#ab-c) [x](#d) [x](page.md#d) ![x](e.png)")
    assert find_broken_links(path) == ["#d", "page.md#d", "e.png"]


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [path for path in PAGES[1:] if f"]({path.relative_to(ROOT)})" not in readme] == []


def test_environment_page_lists_corrsteer_and_telemetry_variables():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("corrsteer/**/*.py"))
    variables = {*re.findall(r"\bCORRSTEER_[A-Z_]+", source), *TELEMETRY_OPT_OUT}
    variables |= {f"CORRSTEER_{field.name.upper()}" for field in fields(ServingConfig)}
    page = (ROOT / "docs/environment.md").read_text(encoding="utf-8")
    assert variables <= set(re.findall(r"`([A-Z_]+)", page))
