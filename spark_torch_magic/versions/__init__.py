"""What differs between the supported versions of the notebook's libraries, in a file for each library.

torch's differences are in `runtime/torch_versions.py`, ipykernel's in `view/clicks.py`, and pyspark's in
`placement/spark/session.py` and `placement/dataframes.py`.
"""
