"""Checks the URL of a store, and spells it one way. No driver is imported or called."""

from __future__ import annotations

import re

# fsspec chains schemes with "::". One slash is what pathlib leaves of s3://x.
_URL = re.compile(r"((?:\w+::)*[A-Za-z][\w+.-]+):(/.*)", re.DOTALL)
# A password may hold slashes, as AWS's secret keys do. A port is no password.
_PASSWORD = re.compile(r"/+[^/@]*:(?!\d+/)[^@]*@")
_SAME_AS = {"s3a": "s3", "s3n": "s3", "gcs": "gs", "wasb": "abfs", "wasbs": "abfss"}
_HAVE_BUCKETS = ("s3", "gs", "abfs", "abfss", "az")
# These keep nothing once the process has ended, cannot be written, or only wrap another file system.
_UNFIT = (
    *("memory", "http", "https", "data", "git", "github", "gist", "dvc", "reference", "dask", "local"),
    *("zip", "tar", "libarchive", "dir", "generic", "asyncwrapper", "cached", "blockcache", "filecache", "simplecache"),
)


def checked_url(given: str) -> str:
    """Return a URL as `tidy_url` does, or raise OSError with words that follow the name of what holds it.

    They show only the scheme, since the rest may hold a secret.
    """
    if not (match := _URL.fullmatch(given.strip())):
        raise OSError("is not a URL. Write it as s3://bucket/folder.")
    typed, rest = match[1].lower(), match[2]
    scheme, host = _SAME_AS.get(typed, typed), rest[2:].partition("/")[0]
    has_colon = scheme in _HAVE_BUCKETS and ":" in host and "@" in rest  # A bucket has no port.
    if "?" in rest or has_colon or _PASSWORD.match(rest) or (scheme in ("s3", "gs") and "@" in host):
        problem = (
            "a password or a query string (after a ?), which would be shown in notices and kept in files. Take it "
            f"out. {credentials_remedy(scheme)}"
        )
        raise OSError(f"has a {typed}: URL with {problem}")
    if scheme == "dbfs":
        raise OSError(
            "cannot use dbfs: URLs. Give the path where Databricks mounts it: /dbfs/folder for dbfs:/folder, and "
            "/Volumes/folder for dbfs:/Volumes/folder."
        )
    if scheme in _UNFIT or "::" in scheme:
        raise OSError(
            f"cannot use {typed}: URLs, where files cannot be written or would not last. Give a folder, or a URL such "
            "as s3://, gs://, abfss:// or hdfs://. For an S3 server of your own, put its address in AWS_ENDPOINT_URL."
        )
    if not rest.startswith("//"):
        raise OSError(
            f"has a {typed}: URL with one slash. Write {typed}:// and give it as text, since pathlib drops a slash."
        )
    if scheme in _HAVE_BUCKETS and not host:
        raise OSError(f"has a {typed}: URL with no bucket. Write it as {typed}://bucket/folder.")
    if re.search(r"#|::|[\0-\x1f]|/\.\.?(/|$)", rest.removeprefix(f"//{host}")):
        raise OSError(
            f"has a {typed}: URL whose path holds #, ::, a control character, or a part that is . or .., which "
            "drivers read in different ways. Choose another name."
        )
    return tidy_url(given)


def tidy_url(url: str) -> str:
    """One spelling for each place: fsspec's scheme in lower case, and no spare slashes or surrounding spaces."""
    scheme, _, rest = url.strip().partition("://")
    host, _, path = rest.partition("/")
    parts = [host, *filter(None, path.split("/"))]
    return f"{_SAME_AS.get(scheme.lower(), scheme.lower())}://{'/'.join(parts) or '/'}"


def credentials_remedy(scheme: str) -> str:
    if scheme == "s3":
        names = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (with AWS_SESSION_TOKEN if they have one), or AWS_PROFILE,"
    elif scheme == "gs":
        names = "GOOGLE_APPLICATION_CREDENTIALS"
    elif scheme in _HAVE_BUCKETS:
        names = "AZURE_STORAGE_ACCOUNT_NAME with AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN"
    elif "hdfs" in scheme:
        names = "HADOOP_USER_NAME, or KRB5CCNAME after a kinit,"
    else:
        names = f"the driver's options, such as FSSPEC_{scheme.upper()}_PASSWORD,"
    return f"Set {names} in the notebook's environment. On Spark, --env NAME forwards each to the executors."
