"""A real Chromium that can reach nothing but loopback."""

import os
import shutil
import subprocess
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.rigs.services import ROOT

_FOLDER = ROOT / ".cache/chromium"
_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--font-render-hinting=none",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


def chromium_path():
    if given := os.environ.get("CAIRN_TEST_CHROMIUM") or shutil.which("chromium"):
        return given
    installing = subprocess.run([ROOT / "tests/rigs/install-chromium.sh", _FOLDER], capture_output=True, text=True)
    if installing.returncode:
        raise RuntimeError(
            "No chromium is on PATH, and Debian's could not be fetched. "
            f"Set CAIRN_TEST_CHROMIUM to the path of a Chromium or a Chrome.\n{installing.stderr}"
        )
    return _FOLDER / "chromium"


@contextmanager
def chromium():
    path = chromium_path()
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
