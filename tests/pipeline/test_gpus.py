"""Stages that run at once are spread over the listed GPUs."""

import nbformat

from fimi_banking.pipeline import notebooks, readiness
from fimi_banking.settings.profiles import load_profile
from fimi_banking.training.models import checkpoints


def test_a_kernel_sees_only_a_gpu_that_no_other_stage_has(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    cells = [
        nbformat.v4.new_code_cell("unused = 1", metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell("import os\nprint(os.environ['CUDA_VISIBLE_DEVICES'])"),
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "python3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "in.ipynb")
    with notebooks._own_gpu():
        notebooks.execute(tmp_path / "in.ipynb", tmp_path / "out.ipynb", {})
    assert nbformat.read(tmp_path / "out.ipynb", as_version=4).cells[-1].outputs[0].text == "6\n"


def test_a_study_accepts_several_gpus_once_they_are_listed(tmp_path, monkeypatch):
    def missing():
        findings = readiness.study_findings(load_profile("smoke"), tmp_path / "out")
        return [finding.subject for finding in findings if not finding.ready]

    monkeypatch.setattr(checkpoints, "visible_gpus", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert missing() == ["devices"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert missing() == []
