"""Optional dependencies are imported only on use, and a missing one is reported with its install command."""

import re
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT, apply_step, make_component

from affectnet.derive import Rewrite
from affectnet.errors import InputError
from affectnet.runtime.extras import MODULES_BY_EXTRA, require_extra

STEPS_BY_EXTRA = {
    "denoise": make_component("SpectralGate"),
    "openai": make_component("Rewrite", model="any", prompt="correct", endpoint="http://127.0.0.1:9/v1"),
    "spacy": make_component("Spacy", model="en_core_web_sm"),
}


def hide_extra(monkeypatch, extra):
    for module in MODULES_BY_EXTRA[extra]:
        monkeypatch.setitem(sys.modules, module, None)


@pytest.mark.parametrize("extra", MODULES_BY_EXTRA)
def test_extra_matches_project_metadata(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

    def get_package_names(requirements):
        return {re.match(r"[\w.-]+", requirement)[0].replace("-", "_") for requirement in requirements}

    assert get_package_names(project["optional-dependencies"][extra]) == set(MODULES_BY_EXTRA[extra])
    assert get_package_names(project["dependencies"]).isdisjoint(MODULES_BY_EXTRA[extra])


def test_error_names_option_package_and_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=r"--onnx.*onnxscript.*pip install 'affectnet\[onnx\]'"):
        require_extra("onnx", required_by="--onnx")


@pytest.mark.parametrize("command", ["check", "fit"])
@pytest.mark.parametrize("extra", STEPS_BY_EXTRA)
def test_missing_extra_is_rejected_before_manifest_is_read(project, capsys, monkeypatch, extra, command):
    hide_extra(monkeypatch, extra)
    project.data |= {"manifest": "missing.csv", "derive": {"derived": STEPS_BY_EXTRA[extra]}}
    assert f"pip install 'affectnet[{extra}]'" in project.get_error(capsys, command=command)


def test_local_rewrite_does_not_require_openai(monkeypatch, tiny):
    hide_extra(monkeypatch, "openai")
    assert len(apply_step(Rewrite(tiny("chat"), "correct", max_tokens=2), ["good day"])) == 1


@pytest.mark.slow
def test_fit_imports_no_extra(project):
    modules = {module for names in MODULES_BY_EXTRA.values() for module in names}
    arguments = project.write_arguments("fit", "--out", project.directory / "run")
    script = (
        "import sys, affectnet.derive; from affectnet.cli import main; "
        f"main({arguments!r}); print('imported:', sorted({modules!r} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "imported: []"
