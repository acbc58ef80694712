"""Chromium in the head's network, where it can reach the coordinator and nothing else."""


def open_page(playwright, site, chromium, **options):
    network = site.path("head", "/proc/1/ns/net")
    wrapper = site.write("browser", f'#!/bin/sh\nexec nsenter --net={network} {chromium} "$@"\n', 0o755)
    browser = playwright.chromium.launch(executable_path=wrapper, args=["--disable-gpu", "--disable-quic"])
    page = browser.new_page(**options)
    page.set_default_timeout(60_000)
    return page
