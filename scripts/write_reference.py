"""Writes the generated parts of the reference: docs/reference/api.md, and the marked parts of options.md."""

import inspect
import re
import textwrap
from pathlib import Path

import spark_torch_magic
import spark_torch_magic.ml
from spark_torch_magic.magic.flags import parser
from spark_torch_magic.magic.magics import LINE_MAGICS, TRAIT_NAMES, TorchDistribute
from spark_torch_magic.settings import GIB, OPTIONS, Settings

REFERENCE = Path(__file__).parents[1] / "docs" / "reference"
PUBLIC = {
    name: getattr(module, name) for module in (spark_torch_magic, spark_torch_magic.ml) for name in module.__all__
}
MAGICS = {f"%{name}": getattr(TorchDistribute, name) for name in LINE_MAGICS}
# Users are given these, and never call their constructors.
RETURNED = ("Job", "Sweep", "Profile", "Shard")
API_HEAD = """\
<!-- Generated from the docstrings by scripts/write_reference.py. -->

# Python API

Import these names from `spark_torch_magic`, and `TorchEstimator` and `TorchModel` from `spark_torch_magic.ml`.
Every other submodule is private. `help()` and `?` show the same text as this page.
Run `%load_ext spark_torch_magic` before an example.
"""


def has_public_signature(name):
    return name not in RETURNED and not (inspect.isclass(PUBLIC[name]) and issubclass(PUBLIC[name], Exception))


def members_of(name):
    """Return the methods and properties that a public class adds, without the getters and setters of Spark's params."""
    if not inspect.isclass(owner := PUBLIC[name]):
        return {}
    keys = [*vars(owner), *(["loader"] if name == "Shard" else [])]  # ParquetData inherits the same method.
    accessors = {verb + key[0].upper() + key[1:] for key in keys for verb in ("get", "set")}
    members = {key: getattr(owner, key) for key in keys if not key.startswith("_") and key not in accessors}
    return {key: member for key, member in members.items() if inspect.isfunction(member) or type(member) is property}


def call_of(name, target):
    """Return how a function or class is called, without the annotations."""
    parameters = inspect.signature(target).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"`{name}{inspect.Signature(plain)}`"


def table(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def markdown_of(docstring):
    """Turn a docstring's Args and Attributes into tables, and its Example into cells."""

    def section(match):
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Example":
            return f"{body}\n"
        entries = re.findall(r"^(\w+): (.*(?:\n .*)*)", body, re.MULTILINE)
        rows = [[f"`{name}`", " ".join(text.split())] for name, text in entries]
        return table(["argument" if title == "Args" else "attribute", "meaning"], rows) + "\n\n"

    return re.sub(r"(?m)^(Args|Attributes|Example):\n((?:(?: .*)?\n)+)", section, docstring + "\n").strip()


def entry_of(name):
    """Return the paragraphs on a public name. A member with arguments or an example gets a heading."""
    target, rows, sections = PUBLIC[name], [], []
    for key, member in members_of(name).items():
        usage, text = f"`{key}`" if type(member) is property else call_of(key, member), inspect.getdoc(member)
        if markdown_of(text) == text:
            rows.append([usage, " ".join(text.split())])
        else:
            sections += [f"### `{name}.{key}`", usage, markdown_of(text)]
    call = [call_of(name, target)] if has_public_signature(name) else []
    members = [table(["member", "meaning"], rows)] if rows else []
    return [f"## `{name}`", *call, markdown_of(inspect.getdoc(target)), *members, *sections]


def default_of(name):
    value, kind = getattr(Settings, name), OPTIONS[name].kind
    if kind == "bytes":
        return f"{value // GIB} GiB" if value >= GIB else f"{value >> 20} MiB"
    if kind == "duration":
        return f"{value / 3600:g} h" if value >= 3600 else f"{value:g} s"
    return f"`{value}`"


def options_parts():
    """Return the generated parts of options.md, by the names that mark them there."""
    flags = [[f"`{usage}`", text] for usage, text in parser().reference.items()]
    settings = [[f"`{name}`", default_of(name), option.text] for name, option in OPTIONS.items() if not option.usage]
    names = ", ".join(f"`{TRAIT_NAMES.get(name, name)}`" for name, option in OPTIONS.items() if option.usage)
    defaults = f"`%config TorchDistribute.num_processes = 4` sets a default. So do {names}, and these:"
    magics = []
    for name in [name for name in MAGICS if name != "%torch_distribute"]:
        usage, _, text = inspect.getdoc(MAGICS[name]).partition("\n\n")
        magics += [f"## `{name}`", f"```\n{usage}\n```", markdown_of(text)]
    return {
        "options": table(["option", "meaning"], flags),
        "settings": textwrap.fill(defaults, 120) + "\n\n" + table(["setting", "default", "meaning"], settings),
        "magics": "\n\n".join(magics),
    }


def pages():
    """Return what each page should hold, by its path."""
    parts = options_parts()
    options = re.sub(
        r"(?s)(<!-- generated: (\w+) -->\n).*?(?=<!-- end -->)",
        lambda match: f"{match[1]}\n{parts[match[2]]}\n\n".replace("(options.md#", "(#"),
        (REFERENCE / "options.md").read_text(),
    )
    api = "\n\n".join([API_HEAD.strip(), *(paragraph for name in PUBLIC for paragraph in entry_of(name))])
    return {REFERENCE / "options.md": options, REFERENCE / "api.md": api + "\n"}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
