"""An operator at the page: what the flows do with it, in their own words."""

import re
from pathlib import Path

from playwright.sync_api import Locator, Page, expect
from rig import Rig

WIDE, PHONE = {"width": 1280, "height": 800}, {"width": 380, "height": 800}


class Operator:
    def __init__(self, page: Page, rig: Rig, screenshots: Path | None) -> None:
        self.page, self.rig, self.screenshots = page, rig, screenshots
        self.dialog, self.notice, self.main = (page.locator(it) for it in ("dialog", "#notices", "main"))

    def open(self, address: str) -> None:
        self.page.goto(f"{self.rig.url}#/{address}")

    def card(self, title: str) -> Locator:
        return self.page.get_by_role("region", name=title)

    def tile(self, label: str) -> Locator:
        return self.page.locator(f'[data-tile="{label}"] b')

    def button(self, name: str, within: Locator | None = None) -> Locator:
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def confirm(self, question: str, verb: str) -> None:
        expect(self.dialog).to_contain_text(question)
        self.button(verb, self.dialog).click()

    def is_told(self, pattern: str) -> None:
        expect(self.notice).to_contain_text(re.compile(pattern))
        self.notice.get_by_role("button", name="Dismiss").click()

    def sign_in(self, token: str) -> None:
        self.page.get_by_label("Token").fill(token)
        self.button("Sign in").click()

    def look(self, name: str) -> None:
        """Checks that what is shown fits a phone, and takes its pictures if any are wanted."""
        for size_name, size in (("narrow", PHONE), ("wide", WIDE)):
            self.page.set_viewport_size(size)
            assert self.page.evaluate("document.documentElement.scrollWidth") <= size["width"], f"{name} is too wide"
            for theme in ("dark", "light") if self.screenshots else ():
                self.page.evaluate("theme => { document.documentElement.dataset.theme = theme }", theme)
                self.page.screenshot(path=self.screenshots / f"{name}-{size_name}-{theme}.png", full_page=True)
