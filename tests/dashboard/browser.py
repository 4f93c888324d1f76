"""The dashboard in a real browser. tests/dashboard/run starts this."""

import argparse
import re
import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import sizes
from flows import FLOWS
from operator_at_page import WIDE, Operator
from playwright.sync_api import Browser, Playwright, expect, sync_playwright
from rig import PATIENCE_SECONDS, Rig

QUIET_CHROMIUM = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
QUIET_FIREFOX = {
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
}
LOG_LINES = 30


def launch(playwright: Playwright, firefox: bool) -> Browser:
    if firefox:
        # This channel drives an unpatched Firefox, over WebDriver BiDi.
        return playwright.firefox.launch(
            channel="moz-firefox", executable_path=shutil.which("firefox"), firefox_user_prefs=QUIET_FIREFOX
        )
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET_CHROMIUM)


def test(user: Operator, rig: Rig) -> None:
    faults: list[object] = []
    user.page.on("pageerror", lambda error: faults.append(error))
    # Chromium itself tries to style the text that replaces a selection in the editor.
    refusal = re.compile(r"^(?!Applying inline style).*Security.Policy", re.S)
    user.page.on("console", lambda message: refusal.match(message.text) and faults.append(message.text))
    user.page.on("request", lambda request: request.url.startswith(rig.url) or faults.append(request.url))
    rig.start_pipeline("shop", 2, "ab")
    for flow in FLOWS:
        began = time.monotonic()
        try:
            flow(user, rig)
            assert not faults
        except Exception:
            print("faults:", faults, "\nthe page:", user.page.locator("body").inner_text())
            for log in sorted(rig.folder.glob("?.log")):
                print(log.name, *log.read_text().splitlines()[-LOG_LINES:], sep="\n")
            raise
        print(f"ok {flow.__name__} ({time.monotonic() - began:.0f} s)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--firefox", action="store_true")
    parser.add_argument("--screenshots", type=Path)
    parser.add_argument("--sizes", action="store_true")
    options = parser.parse_args()
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with ExitStack() as stack:
        rig = Rig(options.binary, Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
        page = launch(stack.enter_context(sync_playwright()), options.firefox).new_page(viewport=WIDE)
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        (sizes.measure if options.sizes else test)(Operator(page, rig, options.screenshots), rig)


if __name__ == "__main__":
    main()
