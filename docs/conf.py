"""Sphinx's settings. The site is built from the repository's root, so that each relative link works in both places."""

import re
import shutil
from pathlib import Path

from pygments.lexers import PythonLexer, TextLexer

project = html_title = "spark_torch_magic"
extensions = ["myst_nb", "sphinx_copybutton"]
root_doc = "README"
include_patterns = ["README.md", "docs/**.md", "example_notebooks/*.ipynb"]
exclude_patterns = [".*", "**/.*", "build"]
myst_heading_anchors = 3
smartquotes = False  # It would turn the two hyphens of an option into a dash.
nb_execution_mode = "off"  # The tests run the notebooks, and compare their outputs.
nb_mime_priority_overrides = [("html", "application/vnd.jupyter.widget-view+json", None)]
html_theme = "furo"
html_show_copyright = html_copy_source = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]


def add_navigation(app, name, source):
    """Make the sidebar from the lists in docs/README.md, so that no page holds Sphinx's own syntax."""
    if name != root_doc:
        return
    source[0] += "\n```{toctree}\n:hidden:\ndocs/README\n```\n"
    for section in Path(app.srcdir, "docs", "README.md").read_text().split("\n## ")[1:]:
        caption = section.partition("\n")[0]
        links = re.findall(r"^- \[(.*?)\]\((.*?)\)", section, re.MULTILINE)
        entries = "".join(f"{title} <docs/{path}>\n" for title, path in links)
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n{entries}```\n"


def add_index(app, error):
    if error is None:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.add_lexer("ipython3", PythonLexer)  # IPython's own takes the body of a cell magic for plain text.
    app.add_lexer("ipythontb", TextLexer)
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_index)
