"""Both UIs in a real browser, on ports other than the defaults."""

import re

from playwright.sync_api import expect

from imm_flows import remerge, run_study
from tests.imm_flows.processes import imm_ui


def test_a_newcomer_finds_the_rows_what_sets_them_apart_and_the_way_back(
    browser, home, prefect_url, write_study, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setenv("PREFECT_API_URL", prefect_url)
        source = run_study(write_study("other.yaml"))["run_id"][0]
        for alpha in (0.25, 0.75):
            remerge(source, alpha=alpha)
        run_study(write_study("blobs.yaml"))
    run_study(write_study("blobs.yaml"), overrides=["training.epochs=1"])

    with imm_ui() as addresses, browser(width=1600) as page:
        accuracy = page.get_by_role("columnheader", name="accuracy").first
        assert list(addresses) == ["MLflow:", "Prefect:", "blobs", "other"]
        page.goto(addresses["Prefect:"])
        page.get_by_role("link", name=re.compile("^blobs · ")).first.click()
        page.get_by_text("Artifacts", exact=True).first.click()
        page.get_by_text("results", exact=True).first.click()
        expect(page.get_by_role("cell", name="mode", exact=True)).to_be_visible()
        page.go_back()
        page.get_by_text("mlflow", exact=True).first.click()
        page.get_by_role("link", name="Open the results in MLflow").click()
        expect(accuracy).to_be_visible()
        assert page.url.startswith(addresses["blobs"])
        expect(page.get_by_role("columnheader", name="settings.epochs").first).to_be_visible()

        page.get_by_role("columnheader").get_by_role("checkbox").first.click()
        page.get_by_role("button", name="Compare", exact=True).click()
        expect(page.get_by_text("Comparing 2 Runs").first).to_be_visible()
        page.get_by_role("link", name="blobs", exact=True).last.click()  # the breadcrumb
        expect(accuracy).to_be_visible()

        page.get_by_role("link", name="Experiments", exact=True).first.click()
        page.get_by_role("link", name="other", exact=True).click()
        expect(accuracy).to_be_visible()
        expect(page.get_by_role("link", name="(re-merged, α=0.25/0.75)")).to_be_visible()
        page.get_by_role("link", name="(re-merged, α=0.75/0.25)").click()
        expect(page.get_by_role("link", name=f"the run {source[:8]}")).to_have_attribute("href", re.compile(source))
        page.get_by_role("button", name="Expand description").click()
        with page.expect_popup() as step:
            page.get_by_role("link", name=re.compile("fisher .*task-2")).click()
        expect(step.value.get_by_text(re.compile("estimator$")).first).to_be_visible()
