"""Reads the manual's pages, and runs their examples. The words after a block's opening fence say how:

    sh, console, python    run in the page's order, on a private instance
    console sample         the same, but the output that it shows is made up; otherwise that must match, with `...`
    yaml                   loaded as settings
    yaml prometheus        checked by promtool
    sh root, sh user       run on the master of bare machines, as root or as an ordinary user
    sh nodes, sh machines  run as root on each of their nodes, or on all of them
    yaml root              loaded, and saved as that master's settings
    sh parsed              cannot run in a test

Whatever its label, the Raccoon commands in a shell block go through their own argument parsers.
"""

import doctest
import itertools
import re
import shlex
import subprocess
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.harness import ROOT

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
PRIVATE = ("sh", "console", "console sample", "python")
ON_MACHINES = ("sh root", "sh user", "sh nodes", "sh machines", "yaml root")
LABELS = (*PRIVATE, *ON_MACHINES, "yaml", "yaml prometheus", "sh parsed")


class Example(NamedTuple):
    page: str
    label: str
    text: str

    @property
    def language(self):
        return self.label.partition(" ")[0]

    def steps(self):
        """Pairs of a script and the output that the page shows for it, if that is meant to be exact."""
        if self.language == "console":
            pairs = (step.split("\n", 1) for step in re.split(r"^\$ ", self.text, flags=re.MULTILINE)[1:])
            return [(command, shown if self.label == "console" else None) for command, shown in pairs]
        return [(f"python -c {shlex.quote(self.text)}" if self.language == "python" else self.text, None)]

    def run(self, site):
        """Returns what it printed."""
        transcript = ""
        for script, shown in self.steps():
            # An example of a refusal is judged by its words.
            options = {"stderr": subprocess.STDOUT, "status": None if shown else 0}
            printed = site.run("bash", "-e", "-o", "pipefail", "-c", script, **options).stdout
            assert "Traceback" not in printed, printed
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert shown is None or doctest.OutputChecker().check_output(shown, printed, flags), (script, printed)
            transcript += printed
        return transcript


def _tokens(path):
    return MarkdownIt("commonmark").enable("table").parse(path.read_text("utf-8"))


def _inline(path):
    return [child for token in _tokens(path) for child in token.children or ()]


def examples(page):
    blocks = (token for token in _tokens(PAGES[page]) if token.type in ("fence", "code_block"))
    return [Example(page, block.info, block.content) for block in blocks]


def code_spans(page):
    return [token.content for token in _inline(PAGES[page]) if token.type == "code_inline"]


def links(page):
    return [target for token in _inline(PAGES[page]) if (target := token.attrs.get("href") or token.attrs.get("src"))]


def anchors(path):
    """As GitHub names them."""
    titles = (text.content for opening, text in itertools.pairwise(_tokens(path)) if opening.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def simple_commands(script):
    """The words of each command, without leading variables or sudo. A redirection's file counts as a command."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for is_operator, words in itertools.groupby(lexer, lambda word: word.startswith(tuple("();<>|&"))):
            if not is_operator and (words := list(itertools.dropwhile(re.compile(r"sudo$|\w+=").match, words))):
                yield words
