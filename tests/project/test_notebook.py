import shutil
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from helpers import ROOT
from nbclient import NotebookClient

import affectnet


@pytest.mark.slow
def test_notebook_runs_ablation_and_prediction():
    shutil.copytree(ROOT / "configs/demo", "configs/demo")
    Path("examples").mkdir()
    notebook = nbformat.read(ROOT / "examples/words_or_voice.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("_.to_csv('new.csv')"))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": "examples"}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = [output.get("data", {}).get("text/html", "") for output in outputs]
    assert sum("Contributions to test CCC" in page for page in pages) == 1
    (run_directory,) = Path("examples/runs").iterdir()
    assert affectnet.Run(run_directory).statistics["shapley"]["value"].sum() > 0.7
    errors = pd.read_csv("examples/new.csv")["valence"] - pd.read_csv("configs/demo/manifest.csv")["valence"][:3]
    assert errors.abs().max() < pd.read_csv("configs/demo/manifest.csv")["valence"].std()
