"""What a fresh interpreter does, in a directory that is not the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def run_python(code, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name.lower() != "nnunet_exttrainer"}
    command = [sys.executable, "-c", code]
    process = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True, check=True)
    return process.stdout.splitlines()[-1]


def test_startup_registers_discovery_directory_last(tmp_path):
    code = "import os; print(os.environ['nnUNet_extTrainer'])"
    directory = run_python(code, tmp_path)
    assert Path(directory, "nnunet_ext_trainers.py").is_file()
    reordered = run_python(code, tmp_path, nnUNet_extTrainer=f"{directory}{os.pathsep}custom")
    assert reordered == f"custom{os.pathsep}{directory}"


def test_startup_imports_only_top_level_module(tmp_path):
    assert (
        run_python("import sys; print([m for m in sys.modules if m.startswith('nnunet')])", tmp_path)
        == "['nnunet_ext']"
    )


def test_cli_parser_and_list_do_not_import_numerical_libraries(tmp_path):
    code = (
        "import sys; from nnunet_ext.cli import main; main(['list']);"
        "print(sorted({'torch', 'numpy', 'SimpleITK'} & set(sys.modules)))"
    )
    assert run_python(code, tmp_path) == "[]"


@pytest.mark.slow
def test_discovery_finds_plugin_and_upstream_trainers(tmp_path):
    code = (
        "from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find;"
        "print(find('nnUNetTrainerTGUNet_7steps').steps, find('nnUNetTrainer_1epoch').__name__)"
    )
    assert run_python(code, tmp_path) == "7 nnUNetTrainer_1epoch"
