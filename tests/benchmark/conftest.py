import pytest

from tests.benchmark.cohort import write_dataset


@pytest.fixture
def raw(nnunet_directories):
    """The directory ``nnUNet_raw``, with dataset 1 in it."""
    write_dataset(nnunet_directories["nnUNet_raw"])
    return nnunet_directories["nnUNet_raw"]


@pytest.fixture
def single_process(monkeypatch):
    for variable, value in {"nnUNet_n_proc_DA": "0", "nnUNet_def_n_proc": "1", "nnUNet_compile": "f"}.items():
        monkeypatch.setenv(variable, value)


@pytest.fixture
def no_figures(monkeypatch):
    """Figures take most of a report's time, and the tests of evaluation cover them."""
    monkeypatch.setattr("nnunet_ext.evaluation.report.writer.draw_plots", lambda *_: {})
