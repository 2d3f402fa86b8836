"""`--on NAME`: finds or makes the kept ranks, and fits the cell's settings to them."""

from __future__ import annotations

import dataclasses

from ..cell.notebook import Notebook
from ..cell.output_names import suggest
from ..errors import LaunchError
from ..job import kept_ranks
from ..job.kept_ranks import KeptRanks
from ..job.remote import detached_ranks
from ..placement.choice import place
from ..rank_range import RankRange
from ..settings import OPTIONS, Settings
from ..view import formatting
from .options import Options

_FIXED = [name for name, option in OPTIONS.items() if option.is_fixed]


def ranks_for(options: Options, settings: Settings, notebook: Notebook) -> tuple[KeptRanks, Settings, list[str]]:
    """Return the ranks of a cell's `--on`, its settings as they fit those, and notices. Raises if they conflict."""
    assert options.on is not None
    namespace = notebook.namespace
    if options.save_script:
        raise LaunchError("--save-script cannot be used with --on: the script would lack what the ranks hold.")
    if options.settings.get("restarts"):
        raise LaunchError("--restarts cannot be used with --on: new ranks would lack what these hold.")
    settings = settings.for_kept_ranks(is_grace_given="grace" in options.settings)
    ranks = kept_ranks.by_label.get(options.on)
    if ranks is not None and ranks.plan.least_nodes:
        ranks.refresh()
    news: list[str] = []
    if ranks is None or ranks.gone.is_set():
        adopted, news = detached_ranks.look_for(options.on, notebook)
        ranks = adopted or ranks
    if ranks is None:
        hint = suggest(options.on, [each.label for each in kept_ranks.living()])
        news = [
            f"{each} This cell starts new ones{', which are not detached' * (not settings.detach)}." for each in news
        ]
        notices = news or [f"Starting new ranks as `{options.on}`.{hint}"] * bool(hint)
        return _new_ranks(options.on, settings, notebook), settings, notices
    fixed = {name: getattr(ranks.settings, name) for name in _FIXED}
    if ranks.ending is None:
        _refuse_conflicts(options, settings, ranks)
        stale = [name for name, frame in ranks.settings.data.items() if namespace.get(name, frame) is not frame]
        notices = [
            f"The ranks' `{name}` is still the shard of the DataFrame that they started with. For the new one, use "
            f"other ranks, or first run `%torch_ranks stop {ranks.label}`, which loses what these hold."
            for name in stale
        ]
        return ranks, dataclasses.replace(settings, **fixed, data=ranks.settings.data), news + notices
    ranks.gone.wait()
    if options.settings.keys().isdisjoint(_FIXED) and not options.data:  # Or `--on gpus` would run on local CPUs.
        data = {name: namespace.get(name, frame) for name, frame in ranks.settings.data.items()}
        settings = dataclasses.replace(settings, **fixed, data=data)
    last_words = [
        f"The earlier ranks last printed:\n{text[-2000:].rstrip()}" for text in [ranks.printed_since()] if text
    ]
    notices = [f"{ranks.end_message} This cell runs on new, empty ones.", *last_words] if ranks.has_run else []
    return _new_ranks(options.on, settings, notebook), settings, notices


def _new_ranks(label: str, settings: Settings, notebook: Notebook) -> KeptRanks:
    return (detached_ranks.DetachedRanks if settings.detach else KeptRanks)(label, place(settings), settings, notebook)


def _refuse_conflicts(options: Options, settings: Settings, ranks: KeptRanks) -> None:
    plan, own, given = ranks.plan, ranks.settings, options.settings
    count, wanted = sum(plan.gpus_per_node) or plan.world_size, given.get("num_processes")
    actual = {
        **{name: getattr(own, name) for name in _FIXED},
        "num_processes": wanted if isinstance(wanted, RankRange) and wanted.fit(count) == count else count,
        "use_gpu": bool(plan.gpus_per_node),
        "backend": own.backend or plan.backend,
        "env": {name: own.env.get(name) for name in given.get("env", ())},
        "files": tuple(path for path in given.get("files", ()) if path in own.files),
    }
    conflicts = [_as_typed(name, given[name]) for name in _FIXED if given.get(name, actual[name]) != actual[name]]
    conflicts += [f"--data {name}" for name, frame in settings.data.items() if own.data.get(name) is not frame]
    if conflicts:
        raise LaunchError(
            f"The ranks `{ranks.label}` are running already ({describe(ranks)}), and were started with another "
            f"{' and '.join(conflicts)}. Leave that out, choose another name, or first run `%torch_ranks stop "
            f"{ranks.label}`, which loses what they hold."
        )


def _as_typed(name: str, value: object) -> str:
    """Spell a setting as its flag, with the value unless that may be long or secret."""
    option = OPTIONS[name]
    return "/".join(option.flags) if option.kind in ("switch", "env", "paths") else f"{option.flags[0]} {value}"


def describe(ranks: KeptRanks) -> str:
    devices, detached = "GPU" if ranks.plan.gpus_per_node else "CPU", ", detached" * ranks.outlives_kernel
    return f"{formatting.count(ranks.plan.world_size, 'rank')}, {ranks.name}, {devices}{detached}"
