"""Python environments with the packages that hosted platforms pin, or with one version of torch.

`python package_sets.py NAME ...` builds them ahead of the tests. Each is built once, in `.venv-platforms/`.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

HOME = Path(__file__).resolve().parents[2] / ".venv-platforms"
# conda-forge's CPU builds are a tenth the size of PyPI's, which has to supply the other versions.
CONDA_BUILDS = {
    **dict.fromkeys(["2.3.1", "2.4.1", "2.5.1", "2.6.0", "2.7.1", "2.8.0", "2.9.1", "2.10.0", "2.13.0"], "cpu_generic"),
    **dict.fromkeys(["2.12.1", "2.14.1"], "cpu_mkl"),
}


@dataclass(frozen=True)
class PackageSet:
    python: str
    torch: str
    numpy: str
    others: str

    @property
    def pins(self):
        return dict(pin.split("==") for pin in f"torch=={self.torch} numpy=={self.numpy} {self.others}".split())


# From the requirements files of `databricks/containers` and `googlecolab/backend-info`, as of August 2026. Those
# do not give Databricks' torch, which is that of its ML runtimes as we remember it. `notebook` is here because
# ipywidgets 7 needs it, and version 7 of it would bring a newer ipykernel.
PLATFORMS = {
    "databricks-15.4": PackageSet(
        "3.11", "2.3.1", "1.23.5",
        "pyspark==3.5.0 ipython==8.15.0 ipykernel==6.25.1 ipywidgets==7.7.2 traitlets==5.7.1 cloudpickle==2.2.1 "
        "pandas==1.5.3 pyarrow==14.0.1 jupyter_client==7.4.9 notebook==6.5.7",
    ),
    "databricks-16.4": PackageSet(
        "3.12", "2.6.0", "1.26.4",
        "pyspark==3.5.2 ipython==8.25.0 ipykernel==6.28.0 ipywidgets==7.7.2 traitlets==5.14.3 cloudpickle==2.2.1 "
        "pandas==1.5.3 pyarrow==15.0.2 notebook==6.5.7",
    ),
    "databricks-17.3": PackageSet(
        "3.12", "2.7.1", "2.1.3",
        "pyspark==4.0.0 ipython==8.30.0 ipykernel==6.29.5 ipywidgets==7.8.1 traitlets==5.14.3 cloudpickle==3.0.0 "
        "pandas==2.2.3 pyarrow==19.0.1 notebook==6.5.7",
    ),
    "colab": PackageSet(
        "3.13", "2.11.0", "2.1.3",
        "pyspark==4.0.4 ipython==7.34.0 ipykernel==6.17.1 ipywidgets==7.7.1 traitlets==5.7.1 cloudpickle==3.1.2 "
        "pandas==2.2.3 pyarrow==18.1.0 jupyter_client==7.4.9 notebook==6.5.7",
    ),
}  # fmt: skip

# The oldest torch also gets the oldest Python and the floor of each dependency.
_FLOORS = "ipython==7.34.0 ipykernel==6.17.1 ipywidgets==7.7.1 traitlets==5.7.1 cloudpickle==2.2.1 notebook==6.5.7"
_RECENT = "ipython==8.30.0 ipykernel==6.29.5 ipywidgets==8.1.9 cloudpickle==3.1.2"
TORCHES = {
    "torch-2.2": PackageSet("3.10", "2.2.2", "1.23.5", _FLOORS),
    **{
        f"torch-{version.rpartition('.')[0]}": PackageSet(python, version, numpy, _RECENT)
        for python, numpy, versions in [
            ("3.11", "1.26.4", "2.3.1 2.4.1 2.5.1 2.6.0 2.7.1 2.8.0 2.9.1 2.10.0 2.12.1"),
            ("3.12", "2.1.3", "2.13.0"),
            ("3.13", "2.1.3", "2.11.0 2.14.1 2.15.0 2.16.0"),
        ]
        for version in versions.split()
    },
}
SETS = {**PLATFORMS, **TORCHES}


def build(name):
    """Make the environment unless it is there already, and return its Python."""
    wanted, folder = SETS[name], HOME / name
    python, stamp = folder / "bin" / "python", folder / "stamp"
    if stamp.exists() and stamp.read_text() == repr(wanted):
        return python
    shutil.rmtree(folder, ignore_errors=True)
    pins, from_conda = wanted.pins, [f"python={wanted.python}", "pip"]
    if flavour := CONDA_BUILDS.get(wanted.torch):
        from_conda += [f"pytorch={pins.pop('torch')}={flavour}*", f"numpy={pins.pop('numpy')}"]
    create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    subprocess.run([*create, "--prefix", folder, *from_conda], check=True)
    requirements = [f"{package}=={version}" for package, version in pins.items()]
    # pyspark 3.5 imports distutils, which Python 3.12 has only through setuptools. The README's cell needs tqdm.
    # An old cryptography stands for the one that a platform has.
    requirements += ["setuptools<81", "tqdm", "cryptography==41.0.3", f"numpy=={wanted.numpy}"]
    # pandas 1.5 has no wheel for Python 3.12. Its build needs pkg_resources, and takes minutes when optimised.
    (limits := folder / "build-constraints.txt").write_text("setuptools<81")
    install = [find_uv_bin(), "pip", "install", "--quiet", "--python", python, "--build-constraints", limits]
    subprocess.run([*install, *requirements], check=True, env={**os.environ, "CFLAGS": "-O0 -g0"})
    stamp.write_text(repr(wanted))
    return python


if __name__ == "__main__":
    for each in sys.argv[1:]:
        build(each)
