"""Finds and sets up the fsspec driver for a URL, and says what its errors mean."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import re
import socket
from typing import Any, NamedTuple

from . import log, processes
from .storage import StoreUnavailable
from .urls import credentials_remedy

_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "abfs": "adlfs", "abfss": "adlfs", "az": "adlfs"}
# Tried once more by the driver, so that one dropped connection does not cost a whole upload. Callers do the rest.
_ATTEMPTS = 2
_S3_ANSWER_SECONDS = 120  # A store may be silent while it joins a large file's parts.
_ARROW_RETRY_SECONDS = 20

# Each pair matches the names of an error's classes, and its text. pyarrow's errors differ only in their text.
_PASSING = (
    r"Connection|Connector|Timeout|Disconnected|Payload|IncompleteRead|HTTPClientError|ResponseParser|gaierror"
    r"|Service(Request|Response)Error|TransportError|EOFError",
    r"AWS Error (NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT)"
    r"|HTTP status (5\d\d|429)|\b(UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED):|Retry policy exhausted"
    r"|Fail(ed)? to get a new connection|ConnectException|SafeModeException|StandbyException"
    r"|after (interpreter )?shutdown",  # Python is exiting. An agent then stores the checkpoint in the kernel's place.
)
_DENIED = (
    r"PermissionError|Credential|Authentication|ProfileNotFound|RefreshError|SSO|TokenRetrieval",
    r"ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|ExpiredToken|HTTP status 40[13]|UNAUTHENTICATED"
    r"|PERMISSION_DENIED|Anonymous caller|^Forbidden: |Must provide either a connection_string|AccessControlException",
)
_NO_BUCKET = (r"NoSuchBucket", r"NO_SUCH_BUCKET|ContainerNotFound|specified bucket does not exist")
_PASSING_ERRNOS = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
_SECRET_NAME = re.compile(r"(?i)SECRET|TOKEN|PASSW|KEY|CONNECTION_STRING|^FSSPEC_[^_]+$")
_SHORTEST_SECRET = 6  # Not the "false" of TOKENIZERS_PARALLELISM.
_LONGEST_DETAIL = 300
_QUIET = logging.NullHandler()


class Unusable(OSError):
    """The store cannot be used until the user acts. The message has the remedy."""


class Driver(NamedTuple):
    """An fsspec file system, and what sets it apart from others."""

    files: Any
    root: str  # The URL's path, as the driver spells it.
    publishes_on_close: bool  # A file that is being written is not seen, and can be discarded.
    has_folders: bool  # They must be made before their files.


def connect(url: str) -> Driver:
    """Make a driver with the credentials of this moment. It is fsspec's own if that is installed, or else pyarrow's."""
    scheme, _, rest = url.partition("://")
    try:
        import fsspec
        import fsspec.asyn
    except ImportError:
        raise _no_driver(scheme, "fsspec") from None
    if (thread := fsspec.asyn.iothread[0]) and not thread.is_alive():  # Older versions do not notice a fork.
        fsspec.asyn.reset_lock()
    protocol = "abfs" if scheme == "abfss" else scheme
    try:
        kind = fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise Unusable(
            f"fsspec knows no {scheme}: URLs. Check the spelling, such as s3://, gs://, abfss:// or hdfs://, or "
            "install the package that adds them."
        ) from None
    except ImportError as error:
        if scheme in _PACKAGES:
            return _connect_through_arrow(scheme, rest)
        raise _no_driver(scheme, "its driver", error) from None
    logging.getLogger("gcsfs").addHandler(_QUIET)  # Or it prints a traceback for each failure, which we report.
    address = f"{protocol}://{rest}"
    options = _configured_options(kind) | kind._get_kwargs_from_urls(address)
    if scheme == "s3":
        ours = {"retries": {"total_max_attempts": _ATTEMPTS}, "read_timeout": _S3_ANSWER_SECONDS}
        ours["max_pool_connections"] = 64  # A table is read in many blocks at once.
        options["config_kwargs"] = ours | options.get("config_kwargs", {})
    try:
        files = kind(**options | {"skip_instance_cache": True, "use_listings_cache": False})
    except (ImportError, OSError) as error:
        if scheme == "hdfs" and (isinstance(error, ImportError) or re.search("libhdfs|libjvm", str(error))):
            remedy = "pyarrow and Hadoop's client, and set JAVA_HOME, HADOOP_HOME and CLASSPATH"
            raise _no_driver(scheme, remedy, error) from None
        raise
    if scheme == "s3":
        files.retries = 1  # These would multiply botocore's.
        files.connect()
    return Driver(files, kind._strip_protocol(address), scheme in _PACKAGES, scheme not in _PACKAGES)


def modules_for(url: str) -> tuple[list[str], list[str]]:
    """Name the modules that `connect` cannot do without for this URL, and all that it would use."""
    scheme, _, rest = url.partition("://")
    scheme = {"s3a": "s3"}.get(scheme.lower(), scheme.lower())
    if driver := _PACKAGES.get(scheme):
        arrow_will_do = scheme in ("s3", "gs") or "@" in rest.partition("/")[0]
        return ["fsspec"] + [driver] * (not arrow_will_do), ["fsspec", driver]
    modules = ["fsspec"]
    with contextlib.suppress(ImportError, ValueError):  # Using the URL says what is wrong.
        import fsspec

        modules.append(fsspec.get_filesystem_class(scheme).__module__.partition(".")[0])
    return modules, modules


def _configured_options(kind: Any) -> dict[str, Any]:
    """fsspec's configuration for a driver, with the FSSPEC_ variables that have been set since it was imported."""
    from fsspec import config

    config.set_conf_env(present := dict[str, Any]())
    return dict(config.apply_config(kind, config.apply_config(kind, {}, present)))


def _connect_through_arrow(scheme: str, rest: str) -> Driver:
    host, slash, path = rest.partition("/")
    try:
        from fsspec.implementations.arrow import ArrowFSWrapper
        from pyarrow import fs

        if scheme == "s3":
            endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
            region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
            bucket, files = host, fs.S3FileSystem(
                endpoint_override=endpoint,
                region=region if endpoint else fs.resolve_s3_region(host),
                background_writes=False,  # They would queue a whole file in memory.
                request_timeout=_S3_ANSWER_SECONDS,
                retry_strategy=fs.AwsStandardS3RetryStrategy(_ATTEMPTS),
            )  # fmt: skip
        elif scheme == "gs":
            files, bucket = fs.FileSystem.from_uri(f"gs://{host}?retry_limit_seconds={_ARROW_RETRY_SECONDS}")
        elif "@" in host and hasattr(fs, "AzureFileSystem"):
            bucket, _, server = host.partition("@")
            files = fs.AzureFileSystem(
                server.partition(".")[0], account_key=os.environ.get("AZURE_STORAGE_ACCOUNT_KEY")
            )
        else:
            raise ImportError
    except (ImportError, NotImplementedError):
        raise _no_driver(scheme, _PACKAGES[scheme]) from None
    return Driver(ArrowFSWrapper(files, skip_instance_cache=True), bucket + slash + path, False, False)


def _no_driver(scheme: str, package: str, error: Exception | None = None) -> Unusable:
    remedy = f"Install {package}." if " " in package else f"Install it with %pip install {package}"
    if " " not in package and processes.PACKAGE_FOLDER.parent.suffix == ".zip":  # The runtime as executors have it.
        remedy = f"Add --pip {package}."
    return Unusable(
        f"{socket.gethostname()} has no driver for {scheme}: URLs{f' ({_detail(error)})' if error else ''}. {remedy}"
    )


def statuses(error: BaseException) -> set[int]:
    """The HTTP statuses in an error and its causes."""
    found = []
    for each in _with_causes(error):
        if isinstance(response := getattr(each, "response", None), dict):
            found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        found += [vars(each).get(name) for name in ("status_code", "status", "code")]
    return {status for status in found if isinstance(status, int)}


def explain(error: BaseException, url: str, name: str, *, may_be_missing: bool) -> OSError:
    """Turn a driver's error into a plain one, which has no secret and can be pickled.

    Only the store's own word that `name` is not there makes a FileNotFoundError.
    """
    if isinstance(error, Unusable):
        return error
    causes, codes, detail = _with_causes(error), statuses(error), _detail(error)
    classes = " ".join(kind.__name__ for each in causes for kind in type(each).__mro__)
    text = "\n".join(map(str, causes))

    def is_like(patterns: tuple[str, str]) -> bool:
        return bool(re.search(patterns[0], classes) or re.search(patterns[1], text))

    if "CERTIFICATE_VERIFY_FAILED" in text:
        return Unusable(
            f"The certificate of the store of {url} is not trusted ({detail}). Set AWS_CA_BUNDLE or SSL_CERT_FILE to "
            "its authority's."
        )
    is_cut_off = any(isinstance(each, OSError) and each.errno in _PASSING_ERRNOS for each in causes)
    if is_cut_off or is_like(_PASSING) or any(code in (408, 429) or (code >= 500 and code != 501) for code in codes):
        return StoreUnavailable(f"The store of {url} is unavailable ({detail}).")
    if is_like(_DENIED) or codes & {401, 403}:
        return PermissionError(
            f"The credentials are missing, or may not list, read, write and delete in {url} ({detail}). "
            + credentials_remedy(url.partition(":")[0])
        )
    if is_like(_NO_BUCKET) or (isinstance(error, FileNotFoundError) and not may_be_missing):
        return Unusable(
            f"The bucket or container of {url} does not exist ({detail}). Check the name and endpoint, or create it."
        )
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), f"{url}/{name}")
    return OSError(f"The store of {url} failed ({detail}).")


def _with_causes(error: BaseException | None) -> list[BaseException]:
    causes: list[BaseException] = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    return causes


def _detail(error: BaseException) -> str:
    """An error on one line, without the environment's secrets or any URL's query string, which may be a signature."""
    values = [value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    parts = [part for value in values for part in re.findall(r'(?:Key=|sig=|": *")([^;&"]+)', value)]
    text = log.hide(log.describe(error), (each for each in values + parts if len(each) >= _SHORTEST_SECRET))
    return " ".join(re.sub(r"\?[\w-]+=[^\s'\"]*", "", text).split())[:_LONGEST_DETAIL].rstrip(".: ")
