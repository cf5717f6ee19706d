"""An adapter in the widget, whose worker's tasks are called here in this process."""

import workbench as wb
from tests.runs import run
from tests.ui.screen import control, settle, text, view, visible
from workbench.ui import tasks


def test_the_field_for_the_base_shows_when_it_is_needed(adapter, moved, tmp_path, monkeypatch):
    def has_field():
        return any(getattr(each, "description", "") == "Base model" for each in visible(bench))

    monkeypatch.chdir(tmp_path)
    bench = view(wb.Workbench(moved, "w8a16"), "Model and data")
    try:
        assert bench.plan and not has_field()
        bench.model = adapter
        settle(bench)
        assert "name it with “Base model”" in text(bench)
        control(bench, "Base model").value = str(moved)
        assert bench.plan and has_field()
        assert f"merged into {moved}" in text(bench)
    finally:
        bench.close()


def test_a_preview_finds_the_base_of_a_run(adapter, moved, out):
    run(adapter, "w8a16", out, dataset=None, base_model=moved)
    found = tasks.find_original(print, run=out, folders=[])
    assert found == {"base": str(adapter), "revision": None, "base_model": str(moved)}
