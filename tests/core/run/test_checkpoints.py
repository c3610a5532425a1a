import json
import random
import threading

import pytest
import safetensors.torch
import torch

from maskwork import UserError, load_encoder
from maskwork.core.run import checkpoints
from maskwork.core.run.checkpoints import read_checkpoint
from maskwork.core.run.display import Display
from maskwork.core.weights.model_file import METADATA_KEY
from tests import runs


@pytest.fixture
def stored(plain_run):
    return plain_run("mae") / "checkpoints/step-00000003.safetensors"


def rewrite(source, target, change):
    with safetensors.safe_open(str(source), "pt") as file:
        record = json.loads(file.metadata()[METADATA_KEY])
    tensors = safetensors.torch.load_file(source)
    change(record, tensors)
    safetensors.torch.save_file(tensors, target, {METADATA_KEY: json.dumps(record)})
    return target


def test_a_renamed_weight_is_named(stored, tmp_path):
    path = rewrite(
        stored, tmp_path / "x", lambda _, tensors: tensors.update(x=tensors.pop("encoder.blocks.1.mlp.fc1.weight"))
    )
    with pytest.raises(UserError, match=r"encoder\.blocks\.1\.mlp\.fc1\.weight is missing"):
        load_encoder(path)


def test_a_newer_version_is_refused(stored, tmp_path):
    with pytest.raises(UserError, match="Upgrade maskwork"):
        read_checkpoint(rewrite(stored, tmp_path / "x", lambda record, _: record.update(format_version=99)))


def test_a_model_file_is_not_a_checkpoint(stored):
    with pytest.raises(UserError, match="no training state"):
        read_checkpoint(stored.parents[1] / "model.safetensors")


def test_any_damage_ends_in_a_clear_error(stored, tmp_path):
    generator, whole = random.Random(0), stored.read_bytes()
    header = whole.rindex(b"}}", 0, 8 + int.from_bytes(whole[:8], "little"))
    for trial in range(150):
        data = bytearray(whole[: generator.randrange(len(whole))] if trial % 5 == 0 else whole)
        if trial % 5:
            at = generator.randrange(header + 16, len(whole)) if trial % 5 == 1 else generator.randrange(header)
            data[at] = generator.choice([byte for byte in b'019"{}[],:\\az\xff' if byte != data[at]])
        (tmp_path / "x").write_bytes(data)
        try:
            found = read_checkpoint(tmp_path / "x")
        except UserError as error:
            assert str(tmp_path / "x") in str(error)
        else:  # the byte carried no meaning
            assert found.progress == read_checkpoint(stored).progress


@pytest.mark.parametrize("value", [None, -1, 2**70, "x", [], {}, [[1]], 1.5, True])
def test_any_wrong_value_in_the_metadata_ends_in_a_clear_error(value, stored, tmp_path):
    places = [("format_version",), ("checksum",), ("spec",), ("progress",), ("progress", "step"), ("spec", "decoder")]
    places += [("spec", "encoder", name) for name in ("width", "depth", "input_size", "patch_size", "mlp_ratio")]
    for *parents, name in places:

        def change(record, _, parents=parents, name=name):
            for parent in parents:
                record = record[parent]
            record[name] = value

        with pytest.raises(UserError):
            read_checkpoint(rewrite(stored, tmp_path / "x", change))


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(stored, tmp_path, monkeypatch):
    write, show, later = checkpoints.write_checkpoint, Display.show, threading.Event()

    def slowly(*arguments):
        assert later.wait(60), "the training waited for the checkpoint"
        write(*arguments)

    monkeypatch.setattr(checkpoints, "write_checkpoint", slowly)
    monkeypatch.setattr(Display, "show", lambda *given: later.set() if given[1]["step"] == 5 else show(*given))
    runs.train("mae", tmp_path, checkpoint_steps=3)
    found, expected = read_checkpoint(tmp_path / "checkpoints" / stored.name), read_checkpoint(stored)
    assert found.progress.step == 3 and found.progress.last_loss == runs.losses(tmp_path)[2]
    assert int(found.state["adamw/encoder.cls_token/step"]) == 3
    torch.testing.assert_close(found.weights.tensors, expected.weights.tensors, rtol=0, atol=0)
    runs.train("mae", tmp_path / "again", resume=tmp_path / "checkpoints" / stored.name)
    assert runs.losses(tmp_path / "again") == runs.losses(tmp_path)[3:]
