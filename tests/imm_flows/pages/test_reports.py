"""Both reports, as a browser shows them on a phone."""

import html

import numpy as np
import pandas as pd
import pytest
import torch

from imm import ImmError
from imm_flows import load_results, run_study
from imm_flows.pages.panels import house_style, png
from imm_flows.studies.report import figures

HOSTILE = """=<script>alert("it's 100%")</script>"""


def readable_on_a_phone(browser, file):
    """Check the layout, and return the page's text and the cells of each table."""
    with browser(width=390) as page:
        page.goto(file.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        # At this width, the panels' 9-point text has 12 pixels.
        assert min(page.evaluate("[...document.images].map(image => image.width)")) >= 345
        cells = "tables => tables.map(table => [...table.rows].map(row => [...row.cells].map(cell => cell.innerText)))"
        return page.inner_text("body"), page.locator("table").evaluate_all(cells)


def test_a_studys_report_explains_itself_and_keeps_names_as_text(write_study, pipeline, cli, browser, tmp_path):
    study = write_study(
        name=HOSTILE, learners=["weight", "joint"], merges=["mean", "mode"], alpha_sweep=[0.2, 0.8], seeds=[0, 1]
    )
    frame = run_study(study)
    pd.testing.assert_frame_equal(load_results(HOSTILE), frame)
    assert frame["run_id"][0] in cli("runs", HOSTILE)
    cli("report", study)
    source = (tmp_path / "report.html").read_text()
    assert "<script" not in source and HOSTILE in html.unescape(source) and source.count("<img") == 10
    assert r"""=$<$script$>$alert("it's 100\%")""" in (tmp_path / "report-results.tex").read_text()
    assert len(pd.read_csv(tmp_path / "report-results.csv")) == len(frame)

    text, (results, _, tasks) = readable_on_a_phone(browser, tmp_path / "report.html")
    assert [row[:2] for row in results[1:]] == [["weight", "mean"], ["weight", "mode"], ["joint", "none"]]
    assert [row[-1] for row in tasks[1:]] == ["a, b", "c, d"]
    for said in ("Mode-IMM: an average", "Weight transfer:", "model mlp", "learning_rate\n0.02", "[16]"):
        assert said in text
    assert "Not shown: joint" in text and "own code" not in text


def test_a_studys_report_keeps_to_its_device_and_works_without_data(write_study, pipeline, cli, tmp_path, monkeypatch):
    run_study(write_study(device="cpu"))
    asked = set()
    monkeypatch.setattr(
        "imm_flows.execution.dispatcher.pick_device", lambda name: asked.add(name) or torch.device("cpu")
    )
    (tmp_path / "table.csv").unlink()
    cli("report", "study", "--out", "later.html")
    assert "table.csv does not exist" in (tmp_path / "later.html").read_text()
    assert asked == {"cpu"}


def test_a_legend_stays_below_its_plot_and_inside_its_panel():
    accuracy = np.random.default_rng(0).random((3, 12))
    sweeps = {f"l2+drop → task-arithmetic (learning_rate=0.0{n}, l2=0.001)": ([0, 0.5, 1], accuracy) for n in range(8)}
    with house_style():
        for figure in (figures.trade_off(sweeps), figures.alpha_curve(([0, 0.5, 1], accuracy))):
            png(figure)
            figure.draw_without_rendering()
            legend, plot = figure.legends[0].get_window_extent(), figure.axes[0].get_tightbbox()
            assert 0 <= legend.y0 < legend.y1 <= plot.y0 and 0 <= legend.x0 < legend.x1 <= figure.bbox.x1
            assert plot.height > 2 * figure.dpi


def test_a_projects_report_gives_each_verdict_and_needs_no_batch(pipeline, write_table, cli, browser, tmp_path):
    (tmp_path / "inbox").mkdir()
    (tmp_path / "project.yaml").write_text("{name: blobs, inbox: inbox, settle_seconds: 0}")
    with pytest.raises(ImmError, match="no history yet"):
        cli("report", "project.yaml")
    write_table("inbox/1.csv", ["a", "<i>b</i>"], count=100)
    second = pd.read_csv(write_table("inbox/2.csv", ["a", "<i>b</i>", "c"], count=100, seed=1))
    second.loc[:2, "label"] = "<i>b</i>"
    second.to_csv("inbox/2.csv", index=False)
    (tmp_path / "inbox/3.csv").write_text("x0,x1\n1,2\n")
    with pytest.raises(ImmError, match="3.csv is bad"):
        cli("update", "project.yaml")
    for batch in (tmp_path / "inbox").iterdir():
        batch.unlink()

    cli("report", "project.yaml")
    text, (confusions, history) = readable_on_a_phone(browser, tmp_path / "report.html")
    assert confusions[1][:3] == ["<i>b</i>", "a", "3 of 103"]
    assert [row[1:3] for row in history[1:]] == [["3.csv", "bad"], ["2.csv", "absorbed"], ["1.csv", "absorbed"]]
    mistakes = sum(int(row[2].split()[0]) for row in confusions[1:])
    assert history[2][history[0].index("before")] == f"{100 * (1 - mistakes / 200):.1f}%"
    assert "has no column 'label'" in history[1][-1]
    assert "The champion is version 2" in text
