"""Reads the manual's code blocks, and runs them in a kernel as a reader would.

A `text` block straight after a `python` or `sh` block states its result. Each of its lines must match a line of the
output, with `...` for any text. A line such as `RankError: ...` says that the cell raises, and a line with `ipdb>` is
typed at the prompt.
"""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import nbformat

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Their examples come from docstrings, so each stands alone.
GENERATED = ("api.md", "options.md")
SKETCH = "# Sketch: it needs "
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```\n(?:```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
_ERROR = re.compile(r"(\w+Error|JobCancelled|JobTimeout): ")
_PROMPT = re.compile(r"\(rank .*\) ipdb> (.*)")
_FRAMEWORKS = re.compile(r"(import|from) (tensorflow|lightning|transformers|deepspeed)")


@dataclass
class Block:
    language: str
    code: str
    result: str

    @property
    def is_sketch(self):
        return self.code.startswith(SKETCH)

    @property
    def sets_up_a_clone(self):
        return self.language == "sh" and self.code.startswith(("pip ", "make "))


@dataclass
class Example:
    """Blocks that run in order, in a namespace and a folder of their own."""

    name: str
    blocks: list

    @property
    def needs(self):
        code = "".join(block.code for block in self.blocks)
        return "frameworks" if _FRAMEWORKS.search(code) else "spark" if "pyspark.sql" in code else "torch"


def blocks_in(text):
    return [Block(*match) for match in BLOCK.findall(text)]


def examples(needs):
    found = []
    for page in PAGES:
        name, text = str(page.relative_to(ROOT)).removeprefix("docs/"), page.read_text()
        parts = {name: text}
        if page.name in GENERATED:
            parts = {f"{name}:{part.split()[0].strip('`')}": part for part in re.split(r"(?m)^##+ ", text)}
        for name, part in parts.items():
            if blocks := [each for each in blocks_in(part) if not (each.is_sketch or each.sets_up_a_clone)]:
                found.append(Example(name, blocks))
    return [each for each in found if each.needs == needs]


def missing_lines(result, output):
    """Return the lines of a stated result that the output lacks. Ranks print in any order."""
    lines = [line.strip() for line in output.splitlines()]
    patterns = {line: ".*".join(map(re.escape, line.strip().split("..."))) for line in result.splitlines()}
    return [line for line, pattern in patterns.items() if not any(re.fullmatch(pattern, each) for each in lines)]


def run_block(kernel, block):
    typed = _PROMPT.findall(block.result)
    reply = kernel.start(block.code if block.language == "python" else f"%%sh -e\n{block.code}", in_browser=bool(typed))
    prompts = kernel.converse(reply, *typed)
    shown = [data.get("text/plain", "") for data in reply.displays]
    output = "\n".join([reply.plain, reply.stderr, *shown, *map(str.__add__, prompts, typed), reply.traceback])
    raises = _ERROR.match(block.result)
    assert reply.error == (raises[1] if raises else ""), f"{block.code}\n{output}"
    assert not missing_lines(block.result, output), f"{block.code}\n{output}"
    return output


def run_example(kernel, example):
    """Run it where nothing is defined, and check that it leaves no process."""
    for path in kernel.folder.glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    kernel.run("%reset -f")
    if any("%torch_" in block.code for block in example.blocks):
        loads = any("%load_ext spark_torch_magic" in block.code for block in example.blocks)
        assert loads or example.name.partition(":")[0].endswith(GENERATED), "the page must load the extension"
    for number, block in enumerate(example.blocks):
        if block.language == "sh":
            _save_as_notebook(example.blocks[:number], kernel.folder / "train.ipynb")
        print(block.code, run_block(kernel, block), sep="\n")
    kernel.run("%torch_ranks stop --all")
    kernel.assert_no_job_is_left(20)


def _save_as_notebook(blocks, path):
    notebook = nbformat.v4.new_notebook()
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python", "language": "python"}
    for block in blocks:
        tags = ["parameters"] if block.code.startswith("# Parameters") else []
        notebook.cells.append(nbformat.v4.new_code_cell(block.code, metadata={"tags": tags}))
    nbformat.write(notebook, path)
