import functools
import os
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and tests run side by side
os.environ.pop("MASKWORK_LAUNCHER", None)

SHARED_DATA = Path(os.environ.get("MASKWORK_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")


@pytest.fixture(scope="session")
def real_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("no real sample files: set MASKWORK_TEST_DATA to a folder that holds them")
    return SHARED_DATA


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep file indexes out of the user's cache, while downloaded weights stay where they are."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(user_cache / "huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """No test cuts the power, and the waits would take a sixth of the time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session")
def plain_run(tmp_path_factory, private_cache):
    """The folder of an undisturbed run of some kind, made when it is first asked for. Leave it as it is."""
    from tests import runs

    @functools.lru_cache(maxsize=None)
    def folder(kind):
        output = tmp_path_factory.mktemp(kind)
        runs.train(kind, output, checkpoint_steps=3)
        return output

    return folder


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """Small data sets that are easy to misread. Leave them as they are."""
    from tests.datasets.sources.cases import make_cases

    return make_cases(tmp_path_factory.mktemp("cases"))


def _captured(capsys, main):
    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return (status, *capsys.readouterr())

    return run


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and gives its status, standard output and standard error."""
    from maskwork.cli import main

    return _captured(capsys, main)


@pytest.fixture
def script(capsys):
    """The same for train_pretrain.py and train_finetune.py, by the name of their command."""
    from maskwork.cli.graphcore import main

    return _captured(capsys, lambda words: main(words[0], words[1:]))


@pytest.fixture
def drop_kernels(monkeypatch):
    """Call it to go on as if the C kernels had not been built."""
    from maskwork.datasets.decode import native
    from maskwork.datasets.transforms import augment

    def drop():
        for name in ("cut_jpeg", "resize", "mirror", "warp", "levels"):
            monkeypatch.setattr(native, name, None)
        augment._policy.cache_clear()

    yield drop
    augment._policy.cache_clear()


@pytest.fixture(params=["kernels", "libraries"])
def either_way(request, drop_kernels):
    """Runs a test with the C kernels and without them, and says whether they are there."""
    from maskwork.datasets.decode import native

    if request.param == "libraries":
        drop_kernels()
    elif not native.cut_jpeg:
        pytest.skip("the C kernels are not built")
    return request.param == "kernels"
