"""Adds bytecode to pyspark.zip, which each executor's Python otherwise compiles for a second when it starts.

Only CI does this, so that the benchmarks time Spark as users have it.
"""

import compileall
import importlib.resources
import re
import shutil
import tempfile
from py_compile import PycInvalidationMode

if __name__ == "__main__":
    archive = importlib.resources.files("pyspark") / "python" / "lib" / "pyspark.zip"
    with tempfile.TemporaryDirectory() as folder:
        shutil.unpack_archive(archive, folder)
        mode = PycInvalidationMode.UNCHECKED_HASH
        tests = re.compile("/tests/")
        compileall.compile_dir(folder, ddir=archive, rx=tests, quiet=1, legacy=True, invalidation_mode=mode)
        shutil.make_archive(archive.with_suffix(""), "zip", folder)
