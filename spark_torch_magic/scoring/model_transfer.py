"""Pickles a model for `predict`, and has Spark send it to each executor once."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import tempfile
import threading
import weakref
from typing import IO, Any, NamedTuple

from ..cell import definitions
from ..cell.capture import Capture
from ..cell.notebook import Notebook, current_shell
from ..cell.prepare import module_fields
from ..placement import bundle
from ..placement.local import search_path
from ..placement.spark import inputs
from ..placement.spark.session import Session, is_local_master
from ..runtime.protocol.messages import Task
from ..runtime.protocol.scoring_plan import LAYERS_NAME, MODEL_NAME, MOVABLE_NAME, WEIGHTS_NAME, PackedFile
from ..runtime.rank.results.unwrap import unwrap
from ..runtime.system.imports import is_a
from ..settings import Settings
from .arguments import CallSignature

_LARGEST_IN_CLOSURE = 1 << 20
_PIPELINE = ("transformers.pipelines.base", "Pipeline")
_adding = threading.Lock()
_added: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()  # By SparkSession and digest.


class HashedFile:
    """A temporary file that hashes what is written to it. It is removed when nothing refers to it."""

    def __init__(self, *, is_named: bool = True) -> None:
        import xxhash

        # A name lets Spark's copy be a link. A file that lasts has none, so that no kill can leave it behind.
        self.file: IO[bytes] = (tempfile.NamedTemporaryFile if is_named else tempfile.TemporaryFile)(
            prefix="stm-model-"
        )
        weakref.finalize(self, self.file.close)
        self.size, self._hash = 0, xxhash.xxh3_128()

    @property
    def digest(self) -> str:
        return str(self._hash.hexdigest())

    def write(self, data: Any) -> None:
        self._hash.update(data)
        self.size += self.file.write(data)

    def tell(self) -> int:
        return self.size

    def flush(self) -> None:
        self.file.flush()

    def mapped(self) -> Any:
        """Map it into memory, where writes change only that copy."""
        self.flush()
        return mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_COPY)


class Packed(NamedTuple):
    """A pickled model, with an archive of the user's modules that it needs."""

    model: HashedFile
    modules: HashedFile
    signature: CallSignature
    float_dtype: str
    notices: list[str]
    imported: dict[str, bool]  # The top-level modules that it names, each with whether loading it imports that.


class _ModelCapture(Capture):
    """A `Capture` that also collects every torch module, so that those which a function uses get eval mode too."""

    sends_parameter_gradients = proxies_trackers = False

    def __init__(self, file: Any) -> None:
        super().__init__(file, Notebook(current_shell()), (), Settings.max_variable_bytes, False)
        self.layers: list[Any] = []
        self.movable: list[Any] = []  # Tensors, and Transformers' pipelines: these have a device too.

    def reducer_override(self, item: Any) -> Any:
        if is_a(item, "torch.nn", "Module"):
            self.layers.append(item)
        elif type(item) is getattr(sys.modules.get("torch"), "Tensor", None) or is_a(item, *_PIPELINE):
            self.movable.append(item)
        return definitions.without_class_id(item, super().reducer_override(item))

    def outer_layers(self) -> list[Any]:
        inner = {id(child) for layer in self.layers for child in layer.children()}
        return [layer for layer in self.layers if id(layer) not in inner]


def pack(model: Any, *, shown_as: str = "model", with_weights: bool = False) -> Packed:
    """Pickle a model as it is now. With `with_weights`, the first entry is its `state_dict`, which needs no code."""
    pickled, archive = HashedFile(), HashedFile()
    capture = _ModelCapture(pickled)
    if with_weights:
        capture.add_value(WEIGHTS_NAME, _weights_of(model, shown_as), shown_as)  # They share the model's memory.
        capture.movable.clear()
    capture.add_value(MODEL_NAME, model, shown_as)
    capture.add_value(LAYERS_NAME, capture.outer_layers(), shown_as)
    capture.add_value(MOVABLE_NAME, list(capture.movable), shown_as)
    capture.close(None)
    notices, required = list(capture.notices), tuple(capture.pickled_modules - {"__main__"})
    task = Task("function", "predict", "", required_modules=required, **module_fields(capture.modules))
    modules = bundle.own_modules(task, search_path(), notices.append)
    inputs.write_archive(archive, modules.files, {})
    float_dtype = str(sys.modules["torch"].get_default_dtype()) if "torch" in sys.modules else "float32"
    return Packed(
        pickled, archive, CallSignature.of(model), float_dtype.removeprefix("torch."), notices, modules.imported
    )


def _weights_of(model: Any, shown_as: str) -> dict[str, Any]:
    """Return the tensors of the modules that a model is or uses. Of several, each key starts with a number."""
    (finder := _ModelCapture(None)).add_value(MODEL_NAME, model, shown_as)
    layers = finder.outer_layers()
    return {
        f"{number}." * (len(layers) > 1) + name: tensor
        for number, layer in enumerate(map(unwrap, layers))
        for name, tensor in layer.state_dict().items()
        if type(tensor) is sys.modules["torch"].Tensor
    }


def send(file: HashedFile, session: Session) -> PackedFile:
    """Inline a small file, or add a large one to Spark's files. Connect has no broadcasts, and they use driver heap."""
    file.flush()
    name = f"stm-model-{file.digest}.bin"
    if file.size <= _LARGEST_IN_CLOSURE:
        return PackedFile(name, os.pread(file.file.fileno(), file.size, 0))
    with _adding:  # A tuning's threads may have the same file.
        if name not in (added := _added.setdefault(session.spark, {})):
            added[name] = _add_to_spark(file, name, session)
    return PackedFile(added[name], None)


def _add_to_spark(file: HashedFile, name: str, session: Session) -> str:
    """Return what an executor gives to `SparkFiles.get`."""
    if session.is_remote:
        with tempfile.TemporaryDirectory() as folder:
            session.spark.addArtifacts(_place(file, os.path.join(folder, name)), file=True)
        return name
    from pyspark import SparkFiles

    # The driver would copy it to just this place, from which it is removed when the session ends.
    path = _place(file, os.path.join(SparkFiles.getRootDirectory(), name))
    if is_local_master(session.conf("spark.master")):  # Its workers can read it there.
        return path
    session.spark.sparkContext.addFile(path)
    return name


def _place(file: HashedFile, path: str) -> str:
    if os.path.exists(path):  # From another session of the same context.
        return path
    with contextlib.suppress(OSError, TypeError):  # It is on another disk, or has no name.
        os.link(file.file.name, path)
        return path
    with file.mapped() as whole, open(f"{path}.partial", "wb") as target:
        target.write(whole)
    os.rename(target.name, path)
    return path
