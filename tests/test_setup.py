"""setup.sh, with a stand-in for Python that records what pip is asked to do."""

import os
import shutil
import subprocess

import pytest

from tests.runs import ROOT

STAND_IN = """#!/usr/bin/env bash
echo "$*" >> "$CALLS"
echo noise
if [[ $2 == venv ]]; then mkdir -p "$3/bin" && cp "$0" "$3/bin/python" && touch "$3/pyvenv.cfg"; fi
[[ $* != *requirements.txt* || -z $FAIL ]]
"""


@pytest.fixture
def setup(tmp_path):
    clone = tmp_path / "a clone"
    clone.mkdir()
    for name in ("setup.sh", "requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, clone)
    (tmp_path / "python").write_text(STAND_IN)
    (tmp_path / "python").chmod(0o755)

    def run(*words, **variables):
        calls = tmp_path / "calls"
        calls.write_text("")
        env = {"PATH": os.environ["PATH"], "PYTHON": str(tmp_path / "python"), "CALLS": str(calls), **variables}
        done = subprocess.run([clone / "setup.sh", *words], env=env, capture_output=True, text=True, cwd=tmp_path)
        return done, calls.read_text()

    run.clone = clone
    return run


def test_it_installs_once_and_leaves_standard_output_to_the_command(setup):
    done, calls = setup("bash", "-c", 'echo "${PATH%%:*}"; exit 7')
    assert (done.returncode, done.stdout) == (
        7,
        f"{setup.clone.resolve()}/.venv/bin\n",
    ) and "-r requirements.txt" in calls
    assert setup()[1] == ""
    (setup.clone / "requirements.txt").write_text("torch\n")
    calls = setup()[1]
    assert "-r requirements.txt" in calls and "-m venv" not in calls


def test_the_kernels_are_built_again_when_their_source_changes_or_they_are_cleaned_away(setup):
    native = setup.clone / "maskwork/datasets/decode/native"
    native.mkdir(parents=True)
    (native / "_kernels.so").touch()
    setup()
    for change in (lambda: (native / "cut.h").write_text("new"), (native / "_kernels.so").unlink):
        assert setup()[1] == ""
        change()
        assert "-r requirements.txt" in setup()[1]
    assert setup()[1] == ""


def test_kernels_of_older_sources_do_not_outlive_a_build_that_fails(setup):
    native = setup.clone / "maskwork/datasets/decode/native"
    native.mkdir(parents=True)
    for suffix in ("noise", ".another-python.so"):  # the stand-in answers "noise" when asked for its suffix
        (native / f"_kernels{suffix}").touch()
    assert setup()[0].returncode == 0 and os.listdir(native) == ["_kernels.another-python.so"]


def test_an_interrupted_install_is_redone_from_the_start(setup):
    done, _ = setup("echo", "ran", FAIL="1")
    assert (done.returncode, done.stdout) == (2, "")
    (setup.clone / ".venv/half-a-package").touch()
    assert setup("echo", "ran")[0].stdout == "ran\n" and not (setup.clone / ".venv/half-a-package").exists()


def test_it_leaves_someone_elses_folder_alone(setup, tmp_path):
    assert setup(MASKWORK_VENV=str(tmp_path))[0].returncode == 2 and (tmp_path / "python").exists()


def test_someone_elses_environment_is_added_to_and_never_wiped(setup, tmp_path):
    (tmp_path / "mine/bin").mkdir(parents=True)
    (tmp_path / "mine/pyvenv.cfg").touch()
    shutil.copy(tmp_path / "python", tmp_path / "mine/bin")
    done, calls = setup(MASKWORK_VENV=str(tmp_path / "mine"))
    assert done.returncode == 0 and "-r requirements.txt" in calls and "-m venv" not in calls


def test_an_environment_outlives_the_variables_that_made_it(setup):
    setup()
    assert setup(PYTHON="")[1] == ""


def test_an_environment_is_not_wiped_for_its_own_interpreter(setup):
    setup()
    own = setup.clone / ".venv/bin/python"
    assert "PYTHON lies in" in setup(PYTHON=str(own))[0].stderr and own.exists()


def test_an_enabled_sdks_wheels_are_installed(setup, tmp_path):
    (tmp_path / "sdk/poplar").mkdir(parents=True)
    assert "no poptorch wheel" in setup(POPLAR_SDK_ENABLED=str(tmp_path / "sdk/poplar"))[0].stderr
    wheel = tmp_path / "sdk/poptorch-3.4.0-cp38-cp38-linux_x86_64.whl"
    wheel.touch()
    assert str(wheel) in setup(POPLAR_SDK_ENABLED=str(tmp_path / "sdk/poplar"))[1]
