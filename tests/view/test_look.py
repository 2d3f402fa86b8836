"""The panel's layout and contrast, measured in JupyterLab."""

import re

import pytest

pytestmark = [pytest.mark.browser, pytest.mark.long]

BUSY_JOB = r"""
from helpers.fake_jobs import *
from spark_torch_magic import view
job = FakeJob(10)
job.state.title = "a sweep with a long name, learning rate 0.001 and batch size 64"
job.state.notify("Mind `this`.")
for rank, phase in zip(job.state.ranks[4:], ["starting", "finished", "failed", "stopped"]):
    rank.phase = phase
job.say(0, "".join(f"\x1b[3{number % 8}mline {number}\x1b[0m\n" for number in range(300)))
job.say(1, "\repoch 1:  40%|####      | 40/100 [00:02<00:03, 19.80it/s, loss=0.123, accuracy=0.456]")
job.state.ranks[3].show(FIGURE)
def add_charts():
    for rank in range(2):
        job.state.metrics.add(rank, [(n, 0.0, {"loss": rank + 1 / (1 + n), "long" * 20: 1.0}) for n in range(50)])
view.watch_in_background(job, "auto")
"""
# Each text's colour over all that lies behind it, with every opacity on the way.
LOWEST_CONTRAST = """panel => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const paint = (colour, alpha) => { pen.fillStyle = colour; pen.globalAlpha = alpha; pen.fillRect(0, 0, 1, 1) };
    const light = () => [...pen.getImageData(0, 0, 1, 1).data].slice(0, 3).map(c => c / 255)
        .map(c => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4)
        .reduce((sum, c, index) => sum + c * [0.2126, 0.7152, 0.0722][index], 0.05);
    const texts = document.createTreeWalker(panel, NodeFilter.SHOW_TEXT), found = [];
    while (texts.nextNode()) {
        const node = texts.currentNode, chain = [];
        if (!node.data.trim() || node.parentElement.closest("style, .stm-mark, .stm-meter")) continue;
        for (let each = node.parentElement; each; each = each.parentElement) chain.unshift(getComputedStyle(each));
        let alpha = 1;
        paint("white", 1);
        for (const style of chain) paint(style.backgroundColor, alpha *= style.opacity);
        const behind = light();
        paint(chain.at(-1).color, alpha);
        found.push([Math.max(behind, light()) / Math.min(behind, light()), node.data]);
    }
    return [found.length, ...found.sort((a, b) => a[0] - b[0])[0]];
}"""
TOPS = """output => [...output.querySelectorAll(".stm-cards:not(details *) .stm-card")].map(
    card => Math.round(card.getBoundingClientRect().top - card.closest(".stm").getBoundingClientRect().top))"""


@pytest.fixture
def output(lab, expect):
    lab.open("look.ipynb", [BUSY_JOB, "add_charts()", "job.end()"])
    lab.run(0)
    expect(lab.output(0).locator(".stm-shown img")).to_be_visible()
    expect(lab.output(0).get_by_role("button", name="Earlier")).to_be_visible()
    yield lab.output(0)
    lab.page.set_viewport_size({"width": 1280, "height": 1400})
    lab.end_kernels()


def test_nothing_jumps_and_all_text_has_contrast_in_light_and_dark(lab, output, expect):
    tops = output.evaluate(TOPS)
    lab.run(1)
    output.get_by_role("button", name="Stacks").click()
    expect(output.locator(".stm-chart")).to_have_count(2)
    expect(output.locator(".stm-stacks")).to_be_visible()
    assert output.evaluate(TOPS) == tops
    lab.page.mouse.move(0, 0)
    for theme in ("JupyterLab Dark", "JupyterLab Light"):
        lab.command("apputils:change-theme", theme=theme)
        expect(lab.page.locator("body")).to_have_attribute("data-jp-theme-name", theme)
        texts, ratio, text = output.locator(".stm-live").evaluate(LOWEST_CONTRAST)
        assert (texts > 100, ratio >= 4.5) == (True, True), (theme, ratio, text)
    lab.run(2)
    expect(output.locator(".stm-record")).to_be_visible()
    assert output.evaluate(TOPS) == pytest.approx(tops, abs=2)


def test_one_click_profiles_a_running_job_and_its_record_keeps_that(lab, expect):
    cell = "%%torch_distribute --cpu --job job\nimport time, torch\nwhile True:\n"
    cell += "    time.sleep(0.2 * rank)\n    torch.distributed.barrier()"
    lab.open("profile.ipynb", ["%load_ext spark_torch_magic", cell])
    lab.run(0)
    lab.run(1)
    output = lab.output(1)
    output.get_by_role("button", name="Profile").click()
    expect(output.locator(".stm-live .stm-profile")).to_contain_text(re.compile("Rank 0 spent .* waiting.* line 4"))
    for theme in ("JupyterLab Dark", "JupyterLab Light"):
        lab.command("apputils:change-theme", theme=theme)
        expect(lab.page.locator("body")).to_have_attribute("data-jp-theme-name", theme)
        assert output.locator(".stm-live .stm-profile").evaluate(LOWEST_CONTRAST)[1] >= 4.5
    output.get_by_role("button", name="Cancel").click()
    expect(output.locator(".stm-record .stm-profile")).to_contain_text("time.sleep(0.2 * rank)")
    lab.end_kernels()


def test_at_400_px_nothing_is_clipped_and_cancel_stays_in_reach(lab, output, expect):
    lab.run(1)
    expect(output.locator(".stm-chart")).to_have_count(2)
    lab.page.set_viewport_size({"width": 516, "height": 600})
    panel = output.locator(".stm-live")
    expect(panel).to_have_js_property("offsetWidth", 400)
    assert panel.evaluate("panel => panel.scrollWidth <= panel.clientWidth")

    def sizes(selector, side):
        """Find and measure in one step, since a redraw replaces the elements."""
        measure = f"each => each.getBoundingClientRect().{side}"
        return panel.evaluate(f"panel => [...panel.querySelectorAll('{selector}')].map({measure})")

    assert 0 < sizes(".stm-title", "height")[0] < 30
    assert sizes(".stm-log", "height") == [14 * 17, 3 * 17, 17]  # The bar's text wraps.
    expect(output.locator(".stm-log").nth(2)).to_have_text("No output yet.")

    plot = output.locator(".stm-plot").first
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    assert sizes(".stm-plot", "width")[0] > 330
    plot.hover()
    shown = plot.locator("i:hover").evaluate("strip => getComputedStyle(strip, '::after').content")
    assert " to 1.0" in shown
    expect(output.locator(".stm-card").first).not_to_be_in_viewport()
    expect(output.get_by_role("button", name="Cancel")).to_be_in_viewport(ratio=1)
