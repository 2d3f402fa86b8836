"""Runs a notebook in a real kernel, and prints each cell with its output. `--save` stores the outputs."""

import argparse
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def show(cell, **_):
    print("\n".join(f">>> {line}" for line in cell.source.splitlines()))
    for output in cell.outputs:
        print(output.get("text") or output.get("data", {}).get("text/plain", "") + "\n", end="")
    print(flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("notebook", type=Path)
parser.add_argument("--save", action="store_true")
arguments = parser.parse_args()
notebook = nbformat.read(arguments.notebook, as_version=4)
NotebookClient(
    notebook,
    resources={"metadata": {"path": arguments.notebook.parent}},
    on_cell_executed=show,
    record_timing=False,
    coalesce_streams=True,
).execute()
if arguments.save:
    for cell in notebook.cells:
        if cell.cell_type == "code":  # A JVM's start-up messages, which name this machine's paths.
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, arguments.notebook)
