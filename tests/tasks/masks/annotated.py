"""Images of one box on another, annotated as other tools write it."""

import base64
import io
import json

import numpy as np
from PIL import Image

from tests.tasks.masks.shapes import TINTS, save, scene

NAMES = ["background", "roof", "Grün"]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, ensure_ascii=False), encoding="utf-8")
    return path


def boxes_of(seed):
    """Left, top, right and bottom of a roof, and of a smaller green patch on it. The last two are outside."""
    return {2: (12 + seed, 10, 22 + seed, 18), 1: (4 + seed, 4, 30 + seed, 28)}


def nested(seed):
    """RGB pixels, and the class of each."""
    classes = np.zeros((40, 56), np.uint8)
    for number, (left, top, right, bottom) in sorted(boxes_of(seed).items()):
        classes[top:bottom, left:right] = number
    noise = np.random.default_rng(seed).normal(0, 8, (40, 56, 3))
    return (TINTS[classes] + noise).clip(0, 255).astype(np.uint8), classes


def _corners(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def coco_record(seeds, name="{}.png", ids=(1, 2)):
    """The smaller object comes first, so that drawing them in order would hide it."""
    objects = [(seed, number, box) for seed in seeds for number, box in boxes_of(seed).items()]
    return {
        "categories": [{"id": 99, "name": "roof"}, *({"id": at, "name": own} for at, own in zip(ids, NAMES[1:]))],
        "images": [{"id": seed, "file_name": name.format(seed), "height": 40, "width": 56} for seed in seeds],
        "annotations": [
            {
                "id": at,
                "image_id": seed,
                "category_id": ids[number - 1],
                "segmentation": [np.ravel(_corners(*box)).tolist()],
                "bbox": [*box[:2], box[2] - box[0], box[3] - box[1]],
            }
            for at, (seed, number, box) in enumerate(objects)
        ],
    }


def images(root, seeds, image):
    for seed in seeds:
        save(root / image.format(seed), nested(seed)[0])
    return root


def coco(root, seeds=range(4), file="annotations.json", image="{}.png", name="{}.png", **options):
    write(root / file, coco_record(seeds, name, **options))
    return images(root, seeds, image)


def encoded(values):
    Image.fromarray(values).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def labelme(root, seeds=range(4), file="{}.json", image="{}.png", name="{}.png", embed=False):
    for seed in seeds:
        shapes = [
            {"label": NAMES[number], "points": _corners(left, top, right - 1, bottom - 1), "shape_type": "polygon"}
            for number, (left, top, right, bottom) in sorted(boxes_of(seed).items())
        ]
        inside = encoded(nested(seed)[0]) if embed else None
        record = {"shapes": shapes, "imagePath": name.format(seed), "imageData": inside}
        write(root / file.format(seed), {**record, "imageHeight": 40, "imageWidth": 56})
    return images(root, seeds if image else (), image)


def yolo(root, seeds=range(4), file="labels/{}.txt", image="images/{}.png"):
    for seed in seeds:
        rows = [
            [number - 1, *((np.array(_corners(left, top, right - 1, bottom - 1)) + 0.5) / (56, 40)).ravel()]
            for number, (left, top, right, bottom) in boxes_of(seed).items()
        ]
        write(root / file.format(seed), "\r\n".join(" ".join(f"{value:.6g}" for value in row) for row in rows))
    return images(root, seeds, image)


def mvtec(root):
    """Good images have no masks, and all the defects are in `test`."""
    for seed, folder in enumerate(["train/good", "test/good", "test/crack", "test/hole"] * 2):
        pixels, classes = scene(seed)
        save(root / f"{folder}/{seed // 4:03}.png", pixels)
        if "good" not in folder:
            save(root / f"ground_truth/{folder[5:]}/{seed // 4:03}_mask.png", (classes > 0) * np.uint8(255))
    return root
