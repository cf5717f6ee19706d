"""The screen as a whole, in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow


def test_the_widget_takes_the_paper_of_colabs_dark_theme(lab_bench):
    expect(lab_bench).to_have_css("background-color", "rgb(255, 255, 255)")
    lab_bench.evaluate("widget => widget.parentElement.style.setProperty('--colab-primary-surface-color', '#383838')")
    expect(lab_bench).to_have_css("background-color", "rgb(56, 56, 56)")
