"""The examples in the documentation that the tests run."""

import re
from collections import Counter
from dataclasses import dataclass

from support.commands import ROOT

#: In the order in which their examples run. An example may read what an earlier one wrote.
PAGES = [ROOT / "README.md", ROOT / "migration_guide.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK_OR_HEADING = re.compile(r"^```(?P<language>\w*)\n(?P<code>(?s:.*?))^```|^#+ (?P<heading>.*)", re.MULTILINE)


@dataclass(frozen=True)
class Example:
    #: The page, the heading, the language and a count, as in `migration_guide-to_trainer-sh-2`.
    name: str
    #: The page and the line.
    place: str
    language: str
    code: str

    @property
    def resumes(self):
        """The folder of the run that a Python example continues, or None."""
        found = re.search(r'"(for-\w+|hf-carried)', self.code)
        return found[1] if found and self.language == "python" else None


def examples():
    """Yield each `sh` and `python` block, except those that install lrshim or run its scripts."""
    counts = Counter()
    for page in PAGES:
        text, heading = page.read_text(), ""
        for found in _BLOCK_OR_HEADING.finditer(text):
            if found["heading"]:
                heading = "_".join(re.findall(r"\w+", found["heading"].lower()))
            elif found["language"] in ("sh", "python") and not found["code"].startswith(("scripts/", "pip ")):
                name = f"{page.stem}-{heading}-{found['language']}"
                counts[name] += 1
                line = text.count("\n", 0, found.start()) + 1
                place = f"{page.relative_to(ROOT)}:{line}"
                yield Example(f"{name}-{counts[name]}", place, found["language"], found["code"])
