"""Chromium in the head's network, where it can reach the coordinator and nothing else."""

from urllib.parse import urlencode

from .server import READ


def open_page(playwright, site, chromium, **options):
    network = site.path("head", "/proc/1/ns/net")
    wrapper = site.write("browser", f'#!/bin/sh\nexec nsenter --net={network} {chromium} "$@"\n', 0o755)
    browser = playwright.chromium.launch(executable_path=wrapper, args=["--disable-gpu", "--disable-quic"])
    context = browser.new_context(**options)
    context.set_default_timeout(60_000)
    return context.new_page()


def link(**chosen):
    return f"http://127.0.0.1:8470/#{urlencode({'token': READ, **chosen})}"
