"""What can be read in a plain cell can be read in the card, the record and the export, at two widths."""

import functools
import re
import time
from pathlib import Path

import pytest
from helpers.browser import FRAMEWORKS_PYTHON
from helpers.support import require

pytestmark = [pytest.mark.browser, pytest.mark.long]

_, *PARTS = re.split(r"(?m)^# %% (.*)\n", Path(__file__).with_name("styles.ipy").read_text())
STYLES = dict(zip(PARTS[::2], map(str.strip, PARTS[1::2]), strict=True))
SET_UP = """\
%load_ext spark_torch_magic
import os, time
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TF_CPP_MIN_LOG_LEVEL="3")
"""
ON_RANKS = "%%torch_distribute -n {} --cpu\n{}\nwhile not os.path.exists({!r}): time.sleep(0.02)"
# The text that is drawn and not cut off, where scrolling to it is allowed, and the number of pictures.
READABLE = """output => {
    const nodes = document.createTreeWalker(output, NodeFilter.SHOW_TEXT), range = document.createRange();
    let text = "", lastBlock;
    while (nodes.nextNode()) {
        range.selectNodeContents(nodes.currentNode);
        let box = range.getBoundingClientRect(), isWhole = box.height > 0, block;
        for (let each = nodes.currentNode.parentElement; each && isWhole; each = each.parentElement) {
            const style = getComputedStyle(each), frame = each.getBoundingClientRect();
            if (["inline", "contents"].includes(style.display)) continue;
            block ??= each;
            if (["auto", "scroll"].includes(style.overflowX)) box = frame;
            isWhole = style.overflowX === "visible" || box.right <= frame.right + 1;
        }
        if (!isWhole || block.closest(".jp-OutputPrompt")) continue;
        text += (block === lastBlock ? "" : "\\n") + nodes.currentNode.data;
        lastBlock = block;
    }
    return [text, [...output.querySelectorAll("img:not(.stm-chart *)")].filter(each => each.offsetWidth).length];
}"""
# What differs from run to run or is only drawing, and where a warning came from.
VARYING = re.compile(
    r"\d+:\d\d(:\d\d(,\d+)?)?|[\d.?]+\s?(\w*/s|s/it|[mu]?s/step)|\b\d+m?s\b|[\u2500-\u259f|¶]"
    r"|^\S+\.py:\d+:|^ *warnings.warn.*"
)
# Jupyter shows the earlier drawings of a text bar between prints. Transformers prints its table's rows as dicts.
NOT_WANTED = re.compile(r"text bar: +\d\d?%|^(Step|Training Loss|Epoch \d/\d\])$|^\s*\[4/4 ")


def read(output):
    """Return an output's lines without their spaces and what varies, and its number of pictures."""
    text, pictures = output.evaluate(READABLE)
    lines = [re.sub(r"(?<=\.625)0+", "", line) for line in text.splitlines() if not NOT_WANTED.search(line)]
    return [kept for line in lines if (kept := "".join(VARYING.sub("", line).split()))], pictures


def differences(plain, output):
    (wanted, pictures), (lines, shown) = plain, read(output)
    text = "".join(lines)
    found = [f"lacks {line}" for line in wanted if line not in text]
    found += [f"shows {junk}" for junk in ("vanishes", "base64", ".stm", "**") if junk in text]
    return found + [f"has {shown} pictures, not {pictures}"] * (shown != pictures)


def assert_reads_as(read_plain, output, page, where):
    """Return the plain reading that the output has. JupyterLab may still be drawing either, so both are read again."""
    deadline = time.monotonic() + 120
    page.set_viewport_size({"width": 1280, "height": 1400})
    while (found := differences(plain := read_plain(), output)) and time.monotonic() < deadline:
        page.wait_for_timeout(50)
    assert found == [], f"{where}: {output.inner_text()}"
    page.set_viewport_size({"width": 520, "height": 1400})
    while (found := differences(plain, output)) and time.monotonic() < deadline:
        page.wait_for_timeout(50)
    assert found == [], f"{where}, at 520 px"
    return plain


@pytest.mark.parametrize("kernel_name", ["python3", "frameworks"])
@pytest.mark.repeat("frameworks")
def test_ranks_read_as_a_plain_cell(lab, expect, kernel_name, tmp_path):
    has_libraries = kernel_name == "frameworks"
    require(not has_libraries or FRAMEWORKS_PYTHON.exists(), "`make test-frameworks` has not made its environment")
    styles = {name: code for name, code in STYLES.items() if name.startswith("library") == has_libraries}
    assert (len(STYLES), len(styles)) == (20, 4 if has_libraries else 16)
    cells = [SET_UP]
    for number, code in enumerate(styles.values()):
        cells += [code, ON_RANKS.format(1 if has_libraries else 2, code, str(tmp_path / str(number)))]
    lab.open(name := f"{kernel_name}.ipynb", cells, kernel_name)
    lab.run_all()
    try:
        plain = {}
        for number, style in enumerate(styles):
            read_plain, output = functools.partial(read, lab.output(1 + 2 * number)), lab.output(2 + 2 * number)
            expect(output.locator(".stm-live")).to_be_visible(timeout=200_000)
            assert_reads_as(read_plain, output, lab.page, f"{style}, in the card")
            (tmp_path / str(number)).touch()
            expect(output.locator(".stm-record .stm-title")).to_contain_text("succeeded")
            plain[style] = assert_reads_as(read_plain, output, lab.page, f"{style}, in the record")
            assert plain[style][0], style
            expect(output.locator(".stm-card")).to_have_count(1)
        with lab.exported(name) as page:
            for number, style in enumerate(styles):
                output = page.locator(".jp-CodeCell").nth(2 + 2 * number).locator(".jp-OutputArea")
                assert_reads_as(functools.partial(plain.get, style), output, page, f"{style}, in the export")
    finally:
        lab.page.set_viewport_size({"width": 1280, "height": 1400})
        lab.end_kernels()
