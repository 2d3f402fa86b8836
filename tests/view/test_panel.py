import gc
import re
import threading

import pytest
from helpers.fake_jobs import FIGURE, PIXEL, FakeJob
from helpers.fake_screen import Screen, ranks_with_cards
from ipywidgets.widgets.widget import _instances as open_widgets

from spark_torch_magic.job.record.job_record import Status
from spark_torch_magic.view import formatting, kernel_hook
from spark_torch_magic.view.feed import Feeds
from spark_torch_magic.view.panel import closed_panels
from spark_torch_magic.view.record import Record

HOSTILE = "<script>alert(1)</script>"


def hostile_job():
    job = FakeJob()
    state, rank = job.state, job.state.ranks[0]
    state.title = state.stall = state.route = rank.host = rank.device = HOSTILE
    state.spark_ui, rank.rows = f'http://x/">{HOSTILE}', {HOSTILE: 5}
    state.notify(HOSTILE)
    state.metrics.add(0, [(1, 0.0, {HOSTILE: 1.0})])
    job.say(0, f"{HOSTILE}\n{HOSTILE}")
    job.fail(0, HOSTILE)
    rank.show({"text/plain": HOSTILE, "image/png": f'">{HOSTILE}'})
    rank.show({"text/plain": "", "text/html": "<table>meant</table>"})
    return job


def test_text_stays_text_and_displayed_html_stays_html(show):
    screen = show(job := hostile_job())
    screen.tick()
    (snapshot,) = (data["text/html"] for data in screen.shell.published if "stm-snapshot" in data.get("text/html", ""))
    assert ("<script" in snapshot, snapshot.count("&lt;script&gt;") >= 4) == (False, True)
    for html in (screen.html(), Record(job.state, Feeds()).bundle()["text/html"]):
        assert "<script" not in html
        assert html.count("&lt;script&gt;") >= 10
        assert "<table>meant</table>" in html


def test_a_card_shows_what_is_known_of_its_rank(show):
    job = FakeJob()
    rank = job.state.ranks[1]
    rank.cpu_percent, rank.memory_bytes, rank.gpu_memory_bytes, rank.rows = (
        97.2,
        300 << 20,
        3 << 30,
        {"df": 1200},
    )
    job.state.ranks[0].cpu_percent = 5
    assert "df: 1,200 rows · CPU 5% to 97% · RAM 300 MiB · GPU 3.0 GiB" in show(job).html()


def test_a_short_job_costs_no_widgets(monkeypatch):
    job = FakeJob()
    screen = Screen(job, monkeypatch, blocking=True)
    job.say(1, "quick")
    job.end()
    screen.view.finish()
    assert screen.messages == []
    assert [data["text/plain"].splitlines()[0] for data in screen.shell.published] == ["[rank 1] quick"]


def test_without_a_hook_a_blocking_cell_has_no_dead_controls(show):
    screen = show(FakeJob(64), blocking=True)
    assert "interrupt to cancel" in screen.html()
    assert [screen.control(name) for name in ("Cancel", "Stacks", "Show ranks")] == [None] * 3


def test_stacks_are_grouped_and_kept_in_the_record(show):
    screen = show(job := FakeJob(4))
    screen.control("Stacks").click()
    assert "Stacks at" in screen.answer()
    screen.control("Cancel").click()
    screen.tick()
    assert job.calls == ["cancel"]
    screen.view.finish()
    groups = re.findall(r"<b>([^<]*)</b></pre><pre>([^<]*)", screen.shell.published[-1]["text/html"])
    assert groups == [("rank 1", "in &lt;backward&gt;"), ("ranks 0, 2-3", "in all_reduce")]


def test_many_ranks_get_a_grid_a_choice_and_the_culprit(show):
    screen = show(job := FakeJob(256))
    assert [len(widget.tooltips) for widget in screen.widgets() if "stm-chips" in widget._dom_classes] == [256]
    assert ranks_with_cards(screen.html()) == [0, 1, 2, 3]
    job.say(201, "said while hidden\n")
    job.fail(77, "rank 77 died")
    screen.control("Show ranks").value = "200-201"
    for _ in range(15):
        screen.tick()
    assert ranks_with_cards(screen.html()) == [77, 200, 201]
    assert "said while hidden" in screen.html()
    (culprit,) = (widget for widget in screen.widgets() if "stm-culprit" in widget._dom_classes)
    assert ranks_with_cards(culprit.children[0].value) == [77]


@pytest.mark.parametrize(
    ("text", "numbers"), [("0-2, 7", [0, 1, 2, 7]), (" 5\u00a03 5,", [5, 3]), ("9 \u2013 8", [8, 9])]
)
def test_choices_of_ranks(text, numbers):
    assert formatting.parse_ranges(text, 8) == numbers


@pytest.mark.parametrize(
    ("text", "why"),
    [("8-999999999", "At most 8"), ("<all>", "&lt;all&gt;&#x27; is neither"), ("1, 16", "no rank 16"), (" ", "none")],
)
def test_a_refused_choice_says_why_and_changes_nothing(show, text, why):
    screen = show(FakeJob(16))
    for entry in ("0-3", text):
        screen.tick()
        screen.control("Show ranks").value = entry
    screen.tick()
    assert why in screen.html()
    assert (ranks_with_cards(screen.html()), screen.control("Show ranks").value) == ([0, 1, 2, 3], "0-3")


def test_paging_reaches_every_line_in_both_directions(show):
    screen = show(job := FakeJob(1))
    assert ("No output yet" in screen.html(), screen.control("Earlier")) == (True, None)
    job.say(0, "".join(f"line {number}.\n" for number in range(5000)))
    screen.tick()
    screen.press("Earlier")
    assert screen.page()[-1] == 4987  # The card shows the last 14.
    seen = {*screen.page(), *range(4986, 5000)}
    for _ in range(5):
        screen.press("Earlier")
        seen.update(screen.page())
    assert seen == set(range(5000))
    screen.press("Start")
    forward = []
    while screen.page():
        forward += screen.page()
        screen.press("Later")
    assert (forward, screen.control("Follow")) == (list(range(5000)), None)


def test_paging_crosses_what_was_not_kept(show):
    screen = show(job := FakeJob(1, log_limit=20_000))
    job.say(0, "".join(f"line {number}.\n" for number in range(100_000)))
    screen.tick()
    pages = []
    for _ in range(8):
        screen.press("Earlier")
        pages.append(screen.html())
    assert (screen.page()[0], any("bytes not kept" in page for page in pages)) == (0, True)


def test_a_search_finds_plain_text_in_every_ranks_whole_log(show):
    screen = show(job := FakeJob(16))
    job.say(0, "filler\n" * 300_000 + "\x1b[31mLoss\x1b[0m (<nan>) twice loss (<nan>)\n" + "filler\n" * 300_000)
    job.say(15, "bar 1\rbar 2 loss (<NaN>)\rbar 3")
    screen.control("Search all logs").value = "loss (<nan>)"
    assert "is in 2 lines of ranks 0, 15" in screen.answer()
    assert re.findall(r"rank (\d+), line ([\d,]+):</span> ([^<]*)<b[^>]*>([^<]*)", screen.html()) == [
        ("0", "300,001", "", "Loss (&lt;nan&gt;)"),
        ("15", "1", "bar 2 ", "loss (&lt;NaN&gt;)"),
    ]
    screen.control("Search all logs").value = "filler"
    assert "600,000 lines of rank 0. These are the first 200." in screen.answer()
    screen.press("Close")
    assert "600,000" not in screen.html()


def test_changes_that_a_loading_page_may_have_dropped_are_sent_again(show, monkeypatch):
    screen = show(job := FakeJob(1))
    monkeypatch.setattr(kernel_hook, "pages_loaded", kernel_hook.pages_loaded + 1)
    job.state.notify("x" * 3000)
    for _ in range(60):
        screen.tick()
    assert sum(3000 < size < 4000 for _, size in screen.messages) == 3


@pytest.mark.parametrize("ranks", [8, 16])
def test_a_flood_stays_within_the_message_budget_and_leaks_nothing(ranks, show, monkeypatch):
    gc.collect()
    before = set(open_widgets)
    screen = show(job := FakeJob(ranks))
    for tick in range(60):
        for rank in job.state.ranks:
            job.say(rank.rank, "some line of output\n" * 3000 + f"{rank.rank} tick {tick}\n\rbar {tick}")
            rank.cpu_percent = tick
            rank.show(FIGURE)
        job.state.metrics.add(0, [(tick, 0.0, {"loss": tick})])
        screen.tick()
    times = [time for time, _ in screen.messages]
    assert min(later - time for time, later in zip(times, times[100:], strict=False)) >= 1
    assert sum(size for _, size in screen.messages) / (times[-1] - times[0]) < 300_000
    for _ in range(15):
        screen.tick()
    assert screen.html().count("tick 59") == len(ranks_with_cards(screen.html())) == (8 if ranks == 8 else 4)
    assert len(screen.html()) < 1_000_000
    job.end()
    monkeypatch.setattr("time.sleep", screen.clock.sleep)
    screen.view.finish()
    for thread in threading.enumerate():
        if thread.name == "closing":
            thread.join()
    assert len(set(open_widgets) - before) < 20  # The outermost, one for the record, and the log browser.
    closed_panels.close_all()
    assert set(open_widgets) <= before
    assert kernel_hook.listeners == {}
    times = [time for time, _ in screen.messages]
    assert min(later - time for time, later in zip(times, times[100:], strict=False)) >= 1


def test_an_idle_panel_sends_only_its_clock(show):
    screen = show(FakeJob())
    screen.messages.clear()
    for _ in range(50):
        screen.tick()
    assert len(screen.messages) in (7, 8)  # One for each second.


def test_the_record_has_status_notices_tails_figures_and_the_chart():
    job = FakeJob(64)
    job.state.notify("mind this")
    job.state.metrics.add(0, [(1, 0.0, {"loss": 0.25})])
    for rank in job.state.ranks:
        job.say(rank.rank, f"last of {rank.rank}.")
    job.state.ranks[50].show(FIGURE)
    job.fail(40, "rank 40 died")
    job.end(Status.FAILED)
    saved = Record(job.state, Feeds()).bundle()
    assert "all of the output" not in saved["text/html"]
    assert ranks_with_cards(saved["text/html"])[:5] == [40, 0, 1, 2, 3]
    assert PIXEL in saved["text/html"]
    for form in saved.values():
        expected = [
            "failed",
            "mind this",
            "rank 40 died",
            "0.25",
            *(f"last of {rank}." for rank in range(64)),
        ]
        assert [text for text in expected if text not in form] == []


@pytest.mark.parametrize("ranks", [2, 256])
def test_the_record_is_bounded(ranks):
    job, flood = FakeJob(ranks), "".join(f"\x1b[3{number % 8}m<{number}>\n" for number in range(3000))
    figure = {"text/plain": "figure", "image/png": "A" * 500_000}
    job.say(1, "x" * 5_000_000)
    for rank in job.state.ranks:
        job.say(rank.rank, f"{flood}{rank.rank}")
        for _ in range(20):
            rank.show(figure)
    job.end()
    saved = Record(job.state, Feeds()).bundle()
    assert len(saved["text/html"]) < 5_000_000
    assert len(saved["text/html"].replace(figure["image/png"], "")) < 700_000
    assert saved["text/html"].count("&lt;2999&gt;") == ranks
    assert len(saved["text/plain"]) < 200_000


def test_the_panel_follows_a_job_that_grows_and_keeps_the_cards_of_one_that_shrinks(show):
    screen = show(job := FakeJob())
    job.state.resize(12, 12, 1 << 20)
    job.say(11, "from the last\n")
    screen.tick()
    assert "12 ranks" in screen.html()
    assert screen.view._panel._chooser.chips.options == tuple(map(str, range(12)))
    job.state.resize(1, 1, 1 << 20)
    for _ in range(10):  # New cards come as the budget of messages allows.
        screen.tick()
    for html in (screen.html(), Record(job.state, Feeds()).bundle()["text/html"]):
        assert "1 rank<" in html
        assert "from the last" in html
