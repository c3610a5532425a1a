import argparse
import collections
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from maskwork.core.interchange.pickles import read_pickled
from maskwork.errors import UserError

both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


class LeavesMarker:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


@both_formats
def test_tensors_and_arguments_come_back(tmp_path, zipped):
    base = torch.arange(24.0).reshape(4, 6)
    tensors = collections.OrderedDict(
        base=base,
        view=base[1:, 2:].T,
        half=base.half(),
        brain=base.bfloat16(),
        count=torch.tensor(3),
        empty=torch.zeros(0),
        parameter=torch.nn.Parameter(base + 1),
    )
    arguments = argparse.Namespace(ratio=0.5, lr=np.float64(0.1), output=Path("runs"), sizes=np.arange(3))
    contents = {"model": tensors, "args": arguments, "loss": np.float32(1), "optimizer": {"step": base}}
    torch.save(contents, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)

    found = read_pickled(tmp_path / "a.pth", skip=["optimizer"])
    torch.testing.assert_close(found["model"], {name: t.detach() for name, t in tensors.items()}, atol=0, rtol=0)
    assert found["args"]["ratio"] == 0.5
    assert not isinstance(found["optimizer"]["step"], torch.Tensor)


@both_formats
def test_code_in_a_checkpoint_is_not_run(tmp_path, zipped, caplog):
    contents = {"weight": torch.ones(2), "extra": LeavesMarker(tmp_path / "marker")}
    torch.save(contents, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    assert read_pickled(tmp_path / "a.pth")["weight"].tolist() == [1, 1]
    assert not (tmp_path / "marker").exists()
    assert "io.open" in caplog.text


def test_code_in_a_plain_pickle_is_not_run(tmp_path):
    (tmp_path / "a.pth").write_bytes(pickle.dumps(LeavesMarker(tmp_path / "marker")))
    with pytest.raises(UserError, match="not a PyTorch"):
        read_pickled(tmp_path / "a.pth")
    assert not (tmp_path / "marker").exists()
    pickle.loads((tmp_path / "a.pth").read_bytes()).close()
    assert (tmp_path / "marker").exists()  # so the file was a fair test


@both_formats
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_a_file_that_is_cut_short_is_refused(tmp_path, zipped, kept):
    path = tmp_path / "a.pth"
    torch.save({"weight": torch.ones(1000)}, path, _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(UserError, match=r"a\.pth is damaged"):
        read_pickled(path)
