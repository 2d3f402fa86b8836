"""Made-up packages, as wheels or installed, and a Python that has only what executors need."""

import re
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


def files_of(name, version, requires=(), files=None, tag="py3-none-any", entry_points=""):
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    headers = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
    headers += [f"Provides-Extra: {extra}" for each in requires for extra in re.findall(r"extra *== *.(\w+)", each)]
    found = {
        **({f"{module}/__init__.py": f"VERSION, TAG = {version!r}, {tag!r}\n"} if files is None else files),
        f"{info}/METADATA": "\n".join(["Metadata-Version: 2.1", *headers, ""]),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
        f"{info}/entry_points.txt": entry_points,
    }
    return {**found, f"{info}/RECORD": "".join(f"{each},,\n" for each in (*found, f"{info}/RECORD"))}


def install(site, *arguments, **details):
    for name, content in files_of(*arguments, **details).items():
        (path := site / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def wheel(folder, name, version, tag="py3-none-any", **details):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{name.replace('-', '_')}-{version}-{tag}.whl", "w") as archive:
        for member, content in files_of(name, version, tag=tag, **details).items():
            archive.writestr(member, content)
    return path


def executors_python(folder):
    """Make an interpreter that has only torch, pandas and pyarrow, and what those depend on."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (site,), names = folder.glob("lib/*/site-packages"), ["torch", "pandas", "pyarrow"]
    for name in names:
        package = metadata.distribution(name)
        needed = (
            each for each in map(Requirement, package.requires or ()) if not each.marker or each.marker.evaluate()
        )
        names += [each.name for each in needed if each.name not in names]
        for first in {line.split(",")[0].split("/")[0] for line in package.read_text("RECORD").splitlines()}:
            if first not in ("..", "__pycache__") and not (site / first).exists():
                (site / first).symlink_to(Path(package.locate_file(first)))
    return folder / "bin" / "python"
