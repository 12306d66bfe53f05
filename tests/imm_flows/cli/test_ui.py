"""Both UIs in a real browser."""

import shutil
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from imm_flows import run_study

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_a_newcomer_finds_the_rows_their_steps_and_the_flow_run(home, write_study):
    run_study(write_study(merges=["mean", "mode"]))
    command = [sys.executable, "-m", "imm_flows", "ui", "--port", "0", "--prefect-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ui:
        try:
            address, flow_runs = (ui.stdout.readline().split()[-1] for _ in range(2))
            assert address.startswith("http://127.0.0.1:")
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
                page = browser.new_page(viewport={"width": 1600, "height": 900})
                page.set_default_timeout(60_000)
                expect.set_options(timeout=60_000)
                page.goto(address)
                expect(page.get_by_role("columnheader", name="accuracy").first).to_be_visible()
                page.get_by_role("link", name="weight → mode · seed 0").click()
                page.get_by_role("button", name="Expand description").click()
                with page.expect_popup() as step:
                    page.get_by_role("link", name="fisher weight · task-2 · seed 0").click()
                expect(step.value.get_by_text("estimator", exact=True)).to_be_visible()

                page.goto(flow_runs)
                page.locator('a[href*="flow-run/"]').first.click()
                page.get_by_text("Artifacts", exact=True).first.click()
                expect(page.get_by_text("results", exact=True).first).to_be_visible()
        finally:
            ui.send_signal(signal.SIGINT)
    assert ui.returncode == 0
