"""`python -m spark_torch_magic`, which is `torch-distribute`."""

from .command_line import main

main()
