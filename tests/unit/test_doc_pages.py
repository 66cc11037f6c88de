"""The documentation's links lead somewhere, and its tables are current."""

import re

import pytest

from support.commands import ROOT, lrshim_cli
from tools import export_table

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_export_table_is_current():
    assert export_table.PAGE.read_text().endswith(export_table.table()), "run tests/tools/export_table.py"


@pytest.mark.parametrize("command", ["inspect", "convert", "replan", "check", "diff", "plot"])
def test_every_flag_is_in_the_reference(command):
    flags = set(re.findall(r"^  (?:-\w, )?(--[a-z-]+)", lrshim_cli(command, "--help").stdout, re.MULTILINE))
    page = (ROOT / "docs/reference.md").read_text()
    assert {flag for flag in flags if flag not in page} <= {"--help", "--output"} < flags | {"--output"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
