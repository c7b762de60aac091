"""Bundles ``docs/_web`` into the site, and provides its two directives.

The scripts are classic ones, not modules, since browsers refuse modules under ``file://``.
"""

from __future__ import annotations

import re
import subprocess
from html import escape
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

ROOT = Path(__file__).parents[2]
WEB, PACKAGES = ROOT / "docs/_web", ROOT / "node_modules"
ENTRIES = ["site.js", "site.css", "explorers.js", "search.js"]
SHIPPED = ["@fontsource/stix-two-math", "lit-html", "minisearch", "prismjs", "temml"]


def defined(folder: str) -> set[str]:
    """The names that ``explorers.js`` imports from a folder, one by one or a whole file's."""
    imports = (WEB / "explorers.js").read_text("utf-8")
    names = set(re.findall(rf'import (\w+) from "./{folder}/', imports))
    for file in re.findall(rf'import \* as \w+ from "./({folder}/.+)"', imports):
        names.update(re.findall(r"export \w+ (\w+)", (WEB / file).read_text("utf-8")))
    return names


class Placeholder(SphinxDirective):
    """Leaves an element for a script to fill. The directive's name says which folder has it."""

    required_arguments = 1
    noun: str

    def run(self) -> list[nodes.Node]:
        kind, (name,) = self.name, self.arguments
        if name not in defined(f"{kind}s"):
            raise self.error(f"There is no {name} in docs/_web/{kind}s.")
        html = (
            f'<div class="{kind}" data-{kind}="{escape(name)}">'
            f"<noscript>This {self.noun} needs JavaScript.</noscript></div>"
        )
        return [nodes.raw("", html, format="html")]


class Explorer(Placeholder):
    """An interactive figure: ``.. explorer:: goals`` shows ``_web/explorers/goals.js``."""

    noun = "figure"

    def run(self) -> list[nodes.Node]:
        element = super().run()
        if self.env.new_serialno("explorer"):
            raise self.error("An explorer keeps its state in the URL, so a page can have only one.")
        return element


class Exercise(Placeholder):
    """``.. exercise:: dispatch`` shows the function of that name in ``_web/exercises``."""

    noun = "exercise"


def bundle(app: Sphinx) -> None:
    static = app.outdir / "_static"
    options = ["--bundle", "--minify", "--loader:.woff2=file", "--log-level=warning"]
    command = [str(PACKAGES / ".bin/esbuild"), *ENTRIES, *options, f"--outdir={static}"]
    subprocess.run(command, cwd=WEB, check=True)
    licences = [f"{n}\n\n{next((PACKAGES / n).glob('LICENSE*')).read_text()}" for n in SHIPPED]
    (static / "licences.txt").write_text("\n\n".join(licences))


def load_explorers(app: Sphinx, page: str, template: str, context: dict, tree: object) -> None:
    if re.search("data-(explorer|exercise)=", context.get("body", "")):
        app.add_js_file("explorers.js", loading_method="defer")


def setup(app: Sphinx) -> None:
    app.add_directive("explorer", Explorer)
    app.add_directive("exercise", Exercise)
    app.add_css_file("site.css", priority=800)
    app.add_js_file("site.js", loading_method="defer")
    app.connect("builder-inited", bundle)
    app.connect("html-page-context", load_explorers)
