import pickle

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from maskwork import UserError
from maskwork.datasets import GeneratedData, MaskedImageFolder
from tests import runs


@pytest.fixture
def folder(tmp_path):
    return runs.make_classes(tmp_path, train=3, validation=None) / "train"


@pytest.mark.parametrize(
    ("options", "tokens", "kept"),
    [({}, 196, 49), ({"input_size": (40, 160), "patch_size": 8, "mask_ratio": 0.9}, 100, 10)],
)
def test_the_six_fields(options, tokens, kept, folder):
    for dataset in (MaskedImageFolder(folder, **options), GeneratedData(pretrain=True, length=4, **options)):
        image, shuffle, restore, keep_mat, restore_mat, mask = dataset[1]
        assert image.dtype == torch.uint8 and image.shape == (3, *options.get("input_size", (224, 224)))
        assert [t.dtype for t in (shuffle, restore, keep_mat, restore_mat, mask)] == [torch.int64] * 2 + [
            torch.half
        ] * 2 + [torch.float]
        x = torch.arange(tokens * 3.0).reshape(tokens, 3)
        assert torch.equal(keep_mat.float().T @ x, x[shuffle[:kept]])
        assert torch.equal(restore_mat.float().T @ x, x[restore])
        assert torch.equal(keep_mat, restore_mat[:kept].T)
        assert torch.equal(mask, 1 - keep_mat.float().sum(1))


def test_every_access_has_a_new_mask_whatever_the_workers(folder):
    def epochs(workers):
        loader = DataLoader(MaskedImageFolder(folder, input_size=64, use_half=False), batch_size=2, num_workers=workers)
        return torch.stack([torch.cat([batch[1] for batch in loader]) for _ in range(2)])

    alone = epochs(0)
    assert torch.equal(alone, epochs(2)) and len(alone.flatten(0, 1).unique(dim=0)) == 12
    resumed = pickle.loads(pickle.dumps(MaskedImageFolder(folder, input_size=64)))
    resumed.set_epoch(1)
    assert torch.equal(resumed[4][1], alone[1, 4])


def test_every_parameter_acts(folder):
    dataset = MaskedImageFolder(
        folder,
        transform=transforms.PILToTensor(),
        target_transform=lambda label: label + 10,
        loader=lambda path: Image.new("RGB", (4, 4), (7, 7, 7)),
        is_valid_file=lambda path: path.endswith("0.jpg"),
        pretrain=False,
    )
    assert [(int(image.max()), label) for image, label in dataset] == [(7, 10), (7, 11)]
    assert MaskedImageFolder(folder, loader=Image.open, input_size=32)[0][0].shape == (3, 32, 32)


def test_mistakes_are_named(folder):
    with pytest.raises(UserError, match="target_transform"):
        MaskedImageFolder(folder, target_transform=int)
    with pytest.raises(UserError, match="patch_size"):
        GeneratedData(50, pretrain=True)
    with pytest.raises(UserError, match="input_size"):
        MaskedImageFolder(folder, transforms.PILToTensor())[0]
    (folder / "blue/0.jpg").write_bytes(b"not an image")
    with pytest.raises(UserError, match=r"0\.jpg"):
        MaskedImageFolder(folder)[0]


def test_generated_items_differ_and_end():
    items = list(GeneratedData(32, image_transform=transforms.ToTensor(), length=16))
    assert len(torch.stack([image for image, _ in items]).unique(dim=0)) == 16
    assert [label for _, label in items] == [*range(8)] * 2
    assert len(GeneratedData()) == 1_000_000
