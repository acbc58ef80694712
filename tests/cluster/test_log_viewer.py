"""The dashboard's log panel in Chromium."""

import re

from playwright.sync_api import expect

from lab.browser import link
from lab.cluster import wait_for
from lab.server import Server

# Playwright keeps every tab in front, so this does to a page what Chromium does to one that has long been hidden.
HIDDEN = """
Object.defineProperties(document, {hidden: {value: true}, visibilityState: {value: "hidden"}});
for (const name of ["setTimeout", "setInterval", "requestAnimationFrame"]) {
    const real = window[name];
    window[name] = (work, ...rest) => new Error().stack.includes("/static/") ? 0 : real(work, ...rest);
}
"""
LINES = "() => [...document.querySelectorAll('#log div')].map(line => line.textContent)"


def scroll_through(page, last, top):
    """Every line that was drawn on the way to the line `last`."""
    seen = set()

    def arrived():
        seen.update(page.evaluate(LINES))
        page.locator("#log").evaluate("(log, top) => log.scrollTop = top", top)
        return last in seen

    assert wait_for(arrived, 120, 0.05), len(seen)
    return seen


def test_no_line_is_lost_in_an_outage_and_any_can_be_reached_found_and_downloaded(site, page):
    server = Server(site)
    site.hostfile({"n1": 1})
    code = """
    print("first \\x1b[1mloss\\x1b[0m=\\x1b[31m0.12\\x1b[0m")
    wait_for()
    for n in range(16000): print(f"line {n:05}", "x" * 160)
    check_in()
    wait_for("done")
    print("the end")
    """
    site.job(code)
    job = server.submit()
    page.goto(link(job=job))
    lines = page.locator("#log div")
    expect(lines).to_have_text(["[rank 0 n1] first loss=0.12"])
    server.kill()
    site.go()
    site.wait_started()
    server.start()
    site.go(name="done")
    expect(lines.last).to_have_text("[rank 0 n1] the end")
    written = ["first loss=0.12", *(f"line {n:05} {'x' * 160}" for n in range(16000)), "the end"]
    shown = [f"[rank 0 n1] {line}" for line in written]
    assert scroll_through(page, shown[0], 0) == set(shown)
    assert lines.count() < 8000

    page.get_by_label("Search", exact=True).fill("LINE 0900")
    expect(page.locator("#hit-count")).to_have_text("10 hits in the whole log")
    page.locator("#hits button").nth(5).click()
    expect(page.locator("#log .target")).to_have_text(shown[9006])
    expect(page.locator("#log .target")).to_be_in_viewport()
    around = page.evaluate(LINES)
    middle = around.index(shown[9006])
    assert around[middle - 50 : middle + 50] == shown[8956:9056]
    assert set(shown[9006:]) <= scroll_through(page, shown[-1], 10**7)

    page.get_by_label("Search", exact=True).fill("loss=0.12")
    expect(page.locator("#hit-count")).to_have_text("1 hit in the whole log")
    page.keyboard.press("Enter")
    expect(page.locator("#log .target mark")).to_have_text(["loss", "=", "0.12"])

    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert re.sub(r"\x1b\[\d+m", "", download.value.path().read_text()).splitlines() == shown
    assert server.request("GET", download.value.url, token=None).status_code == 404


def test_colours_and_bars_of_all_ranks_in_a_hidden_tab(site, page):
    server = Server(site)
    site.hostfile({"n1": 1, "n2": 1})
    code = """
    from tqdm import tqdm
    print("\\x1b[38;2;1;2;3mtinted\\x1b[0m \\x1b[32mgreen\\x1b[0m")
    bar = tqdm(total=50, mininterval=0, bar_format="step {n}")
    for step in range(50):
        if step == 25: wait_for()
        bar.update(); time.sleep(0.02)
    bar.close()
    """
    site.job(code)
    page.add_init_script(HIDDEN)
    page.goto(link(job=server.submit()))
    bars = page.locator("#log div", has_text="step")
    expect(bars).to_have_text(["[rank 0 n1] step 25", "[rank 1 n2] step 25"])
    expect(page.get_by_text("tinted").first).to_have_css("color", "rgb(1, 2, 3)")
    assert page.get_by_text("green").first.get_attribute("style") == "color: var(--ansi-2);"
    site.go()
    expect(page).to_have_title(re.compile("succeeded"))
    expect(bars).to_contain_text(["step 50", "step 50"])
    assert len(page.evaluate(LINES)) == 4


def test_the_chosen_attempt_stays_and_dropped_output_is_marked(site, page):
    server = Server(site)
    site.hostfile({"n1": 1})
    code = """
    print("this is attempt", attempt)
    if attempt == 3:
        for n in range(30000): print(n, "x" * 100)
    else:
        wait_for(f"fail{attempt}"); sys.exit(3)
    """
    site.job(code, restart={"max": 2, "backoff": 0}, log_limit="1MB")
    page.goto(link(job=server.submit()))
    log = page.locator("#log")
    expect(log).to_contain_text("this is attempt 1")
    site.go(name="fail1")
    expect(log).to_contain_text("this is attempt 2")
    page.get_by_label("Attempt", exact=True).select_option("1")
    expect(log).to_contain_text("this is attempt 1")
    site.go(name="fail2")
    expect(page.locator("#verdict h2")).to_have_text("Every rank exited 0")
    expect(log).to_contain_text("this is attempt 1")
    page.reload()
    expect(log).to_contain_text("this is attempt 1")

    page.get_by_label("Attempt", exact=True).select_option("3")
    expect(log).to_contain_text("29999")
    seen = scroll_through(page, "[rank 0 n1] this is attempt 3", 0)
    assert "[orch: gap: output was dropped here to keep within log_limit]" in seen
