import re
import runpy

from commands import ROOT

from s2l.config.presets import METHODS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]


def test_generated_sections_are_current():
    pages = dict(runpy.run_path(ROOT / "scripts/generate_docs.py")["generate_pages"]())
    assert {"README.md", "settings.md", "api.md"} <= {path.name for path in pages}
    assert not [path.name for path, text in pages.items() if path.read_text() != text], "Run `make docs`."


def test_every_method_is_documented():
    text = (ROOT / "docs/methods.md").read_text()
    assert not [method for method in METHODS if f"`{method}`" not in text]


def test_every_relative_link_has_a_target():
    def list_anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]

    broken_links = []
    for page in [*PAGES, *ROOT.glob("notebooks/*.py")]:
        for filename, anchor in re.findall(r"\]\(([\w./-]*\.\w+|)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / filename if filename else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append((page.name, filename, anchor))
    assert not broken_links
