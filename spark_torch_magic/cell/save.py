"""Implements `--save-script`: writes a job, with its own copy of the runtime, as a folder that torchrun can run."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

from ..errors import LaunchError
from ..paths import local_path
from ..placement import bundle
from ..placement.local import search_path
from ..runtime.rank.prologue import PAYLOAD_FILE
from .script import FIRST_LINE, SUPPORT_FOLDER
from .submission import Submission

_PARTS = (SUPPORT_FOLDER, PAYLOAD_FILE, "train.py")


def save_script(submission: Submission, destination: str) -> Path:
    folder = Path(local_path(destination, "--save-script")).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _refuse_to_overwrite(folder)
        # Write to a staging folder first, so that a full disk leaves an earlier save intact.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as name:
            staging = Path(name)
            for relative, source in {
                **bundle.own_modules(submission.task, search_path(), submission.notices.append).files,
                **bundle.runtime(),
            }.items():
                target = staging / SUPPORT_FOLDER / relative
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)
            with (staging / PAYLOAD_FILE).open("wb") as file:
                submission.payload.file.seek(0)
                shutil.copyfileobj(submission.payload.file, file)
            (staging / "train.py").write_text(submission.task.script, encoding="utf-8")
            if (folder / SUPPORT_FOLDER).exists():
                (folder / SUPPORT_FOLDER).rename(staging / "old")
            for part in _PARTS:
                (staging / part).replace(folder / part)
    except OSError as error:
        raise LaunchError(f"Cannot save the script in {folder}: {error.strerror}. Choose another folder.") from None
    return folder


def _refuse_to_overwrite(folder: Path) -> None:
    script = folder / "train.py"
    if script.is_file() and script.read_bytes().startswith(FIRST_LINE.encode()):
        return
    for part in _PARTS:
        if (folder / part).exists():
            raise LaunchError(
                f"{folder / part} exists and is not from --save-script. Move it, or choose another folder."
            )
