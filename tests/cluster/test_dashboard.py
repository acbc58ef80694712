"""The dashboard in Chromium, which runs on the cluster's head."""

import pytest
from playwright.sync_api import expect, sync_playwright

from lab.browser import open_page
from lab.server import CONTROL, READ, Server

MARKUP = "<img src=x onerror=\"document.title='owned'\"><b>bold</b>"


@pytest.fixture
def page(site, tool):
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = open_page(playwright, site, tool("chromium"))
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1") or errors.append(request.url))
        yield page
        assert errors == []


def test_following_a_failure_and_cancelling_a_job(site, page):
    server = Server(site)
    code = f"print({MARKUP!r})\nprint('rank', rank, 'is up')\nwait_for()\nif last: raise ValueError('<i>bad</i> batch')"
    site.job(code + "\ntime.sleep(600)", name="<u>doomed</u>")
    site.job("time.sleep(600)", file="other.yaml", name="other")
    server.submit()
    other = server.submit("other.yaml")

    page.goto("http://127.0.0.1:8470/")
    expect(page.get_by_text("A token is needed")).to_be_visible()
    page.goto(f"http://127.0.0.1:8470/#token={READ}")
    page.get_by_role("link", name="<u>doomed</u>").click()
    assert READ not in page.url
    expect(page.locator("#log")).to_contain_text("rank 3 is up")
    expect(page.locator(".charts h2")).to_have_text(["CPU", "Memory", "Collectives"])
    page.get_by_role("button", name="Take stacks").click()
    expect(page.locator("#stacks")).to_contain_text("Ranks 0-3 at job.py:9")

    site.go()
    expect(page.locator("#verdict h2")).to_have_text("rank 3 on n2 raised ValueError: <i>bad</i> batch")
    expect(page.locator(".timeline .badge")).to_have_text(["starting", "running", "failure", "term", "clean", "failed"])
    expect(page.get_by_role("button", name="Rank 3 on n2: failed")).to_be_visible()
    expect(page.locator("#log")).to_contain_text(MARKUP)
    assert page.locator("main img, main b, main i, main u").count() == 0 and "owned" not in page.title()

    page.locator("#rank-0").focus()
    for key in ("ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#log div")).to_have_text([MARKUP, "rank 1 is up"])
    page.keyboard.press("/")
    page.keyboard.type("is up")
    expect(page.locator("#log div")).to_have_text(["rank 1 is up"])

    page.get_by_role("link", name="Jobs").click()
    page.get_by_role("link", name="other").click()
    page.get_by_role("button", name="Cancel job").click()
    page.locator("#ask-yes").click()
    expect(page.locator("#ask")).to_contain_text("needs the control token")
    assert server.report(other)["state"] == "running"
    page.locator("#ask-token").fill(CONTROL)
    page.keyboard.press("Enter")
    expect(page.locator("#verdict h2")).to_have_text("cancelled on request")
    assert server.wait(other)["exit_code"] == 130


def test_a_thousand_ranks_are_one_tab_stop_in_light_and_dark(site, page):
    site.write("pool", "gpu[001-125] slots=8\nn1 slots=1\n")
    server = Server(site, "--pool", "pool")
    site.job("time.sleep(600)")
    server.submit(hostfile="n1 slots=1")
    queued = server.submit(nodes=126)
    page.goto(f"http://127.0.0.1:8470/#token={READ}&job={queued}")
    expect(page.locator(".rank")).to_have_count(1001)
    assert page.locator('.rank[tabindex="0"]').count() == 1
    page.locator("#rank-0").focus()
    page.keyboard.press("End")
    expect(page.locator("#rank-1000")).to_be_focused()
    for scheme, colour in (("light", "rgb(245, 246, 248)"), ("dark", "rgb(15, 18, 24)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)
