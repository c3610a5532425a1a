"""Small data sets that are easy to misread. It needs nothing of maskwork, so that any release can be tried on them."""

import io
import json
import tarfile
import zipfile

import numpy as np
from PIL import Image


def encoded(pixels, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(np.uint8(pixels)).save(file, kind, **options)
    return file.getvalue()


def picture(n, kind="PNG"):
    """Dark if `n` is even, and unlike any other."""
    return encoded(np.random.default_rng(n).integers(0, 60, (16, 16, 3)) + 150 * (n % 2), kind)


def mask(n):
    return encoded(255 * (np.random.default_rng(n).random((4, 4)) > 0.7).repeat(4, 0).repeat(4, 1))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode() + b"\n")
    return path


def write_tar(path, members, mode="w"):
    """A member's content is bytes, or text for a symbolic link."""
    with tarfile.open(write(path, b""), mode) as file:
        for name, content in members.items() if isinstance(members, dict) else members:
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            file.addfile(member, io.BytesIO(content))
    return path


def write_zip(path, members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(write(path, b""), "w", compression) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return path


def write_parquet(path, columns, **class_names):
    import pyarrow
    import pyarrow.parquet

    features = {name: {"names": names, "_type": "ClassLabel"} for name, names in class_names.items()}
    table = pyarrow.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, write(path, b""), row_group_size=5)
    return path


def vector(n):
    return [n % 2, n // 2 % 2, n // 4 % 2, int(n == 3)]


def make_lists(root):
    for n in range(40):
        write(root / f"i/{n}.png", picture(n))
        write(root / f"{'train' if n < 30 else 'validation'}/{n}.png", picture(n))
    for name, (head, row) in {
        "plain": ("label", lambda n: "ab"[n % 2]),
        "tags": ("tags", lambda n: ("cat|wet", "wet|cat", "dog", "")[n % 4]),
        "ages": ("age", lambda n: f"{18 + 1.3 * (n % 30):.1f}"),
        "missing": ("label", lambda n: ("a", "b", "NA", "a")[n % 4]),
        "numbered_tags": ("labels", lambda n: '"{}"'.format(("3,0", "0,1", "1", "3")[n % 4])),
        "vectors": ("labels", lambda n: f'"{vector(n)}"'),
        "one_hot": ("mole,cyst,wart", lambda n: ",".join(str(float(n % 3 == k)) for k in range(3))),
        "uncertain": ("fluid,mass,scar", lambda n: f"{n % 2},{n // 2 % 2},{-1 if n == 7 else n // 4 % 2}"),
        "named_target": ("ship,target,plane", lambda n: f"{n % 2},{n // 2 % 2},{n // 4 % 2}"),
        "phases": ("kind,phase", lambda n: f"{'ab'[n % 2]},{('train', 'train', 'dev', 'test')[n // 2 % 4]}"),
    }.items():
        write(root / f"{name}.csv", [f"path,{head}", *(f"i/{n}.png,{row(n)}" for n in range(40))])
    write(
        root / "long.csv", ["path,label", *(f"i/{n // 2}.png,{('cat', 'wet', 'dog', 'dry')[n % 4]}" for n in range(80))]
    )
    write(root / "repeats.csv", ["path,label", *(f"i/{n % 40}.png,{'ab'[n % 2]}" for n in range(110))])
    sides = (f"i/{n % 40}.png,{'ab'[n % 2]},{'train' if n < 40 else 'validation'}" for n in range(50))
    write(root / "overlap.csv", ["path,label,split", *sides])
    write(root / "in_folders.csv", [f"{'train' if n < 30 else 'validation'}/{n}.png,{'ab'[n % 2]}" for n in range(40)])


def make_folders(root):
    for split, count in (("train", 16), ("valid", 8)):
        for n in range(count):
            for folder in ("metadata", "classes_csv"):
                write(root / f"{folder}/{split}/{n}.png", picture(n + 2 * count))
        rows = [json.dumps({"file_name": f"{n}.png", "label": ("cat", "dog")[n % 2]}) for n in range(count)]
        write(root / f"metadata/{split}/metadata.jsonl", rows)
        rows = [f"{n}.png, {n % 2}, {int(n % 3 == 0)}" for n in range(count)]
        write(root / f"classes_csv/{split}/_classes.csv", ["filename, crack, rust", *rows])
    for n in range(16):
        write(root / f"ids/train_images/a{n:03}.png", picture(n))
        write(root / f"with_masks/images/{n}.png", picture(n))
        write(root / f"with_masks/masks/{n}.png", mask(n))
        write(root / f"masks_beside/{'ab'[n % 2]}/{n}.jpg", picture(n, "JPEG"))
        write(root / f"masks_beside/{'ab'[n % 2]}/{n}.png", mask(n))
    write(root / "ids/train.csv", ["id_code,diagnosis", *(f"a{n:03},{n % 2}" for n in range(16))])
    for n in range(24):
        write(root / f"class_called_test/{('control', 'placebo', 'test')[n % 3]}/{n}.jpg", picture(n, "JPEG"))
        write(root / f"numbered/{n % 12}/{n}.png", picture(n))
        write(root / f"copies/train/{'ab'[n % 2]}/{n}.png", picture(n))
    for n in range(8):
        write(root / f"copies/validation/{'ab'[n % 2]}/other{n}.png", picture(n))
    rows = [f"P{n // 5},{n}.png,{('well', 'ill')[n // 5 % 2]}" for n in range(100)]
    write(root / "patients/labels.csv", ["patient_id,path,label", *rows])
    for n in range(100):
        write(root / f"patients/{n}.png", picture(n))


def make_archives(root):
    for number, label in enumerate(("healthy", "sick")):
        files = {f"{label}/{('left', 'right')[n % 2]}/{n}.png": picture(10 * number + n) for n in range(10)}
        write_zip(root / f"zips/{label}.zip", files)
        write_tar(root / f"two_tars/part{number}.tar", {f"data/{name}": content for name, content in files.items()})
        name = ("test_tube", "beaker")[number]
        write_zip(root / f"glassware/{name}.zip", {f"{n}.png": picture(10 * number + n) for n in range(10)})
        shard = {
            f"{n}.{field}": [picture(10 * number + n), b"%d" % (n % 2)][field == "cls"]
            for n in range(10)
            for field in ("png", "cls")
        }
        write_tar(root / f"shards/train-{number:04}.tar", shard)

    def samples(count, key, classes=2):
        return [
            m for n in range(count) for m in ((f"{key(n)}.png", picture(n)), (f"{key(n)}.cls", b"%d" % (n % classes)))
        ]

    write_tar(root / "dots.tar", samples(16, "scan_1.5T_{}".format))
    write_tar(root / "repeated_keys.tar", samples(20, lambda n: n % 10))
    write_tar(root / "twelve.tar", samples(24, str, 12))
    write_tar(root / "few_masks.tar", [*samples(16, str), ("3.mask.png", mask(3)), ("5.mask.png", mask(5))])
    files = {f"{'ab'[n % 2]}/{n}.png": picture(n) if n < 8 else f"../{'ab'[n % 2]}/{n - 8}.png" for n in range(16)}
    write_tar(root / "links.tar", files)
    for name, label in {"vectors": vector, "missing": lambda n: (0, 1, -1, 0)[n % 4]}.items():
        fields = ((("png", picture(n)), ("json", json.dumps({"label": label(n)}).encode())) for n in range(40))
        write_tar(
            root / f"{name}.tar", {f"{n}.{field}": content for n, own in enumerate(fields) for field, content in own}
        )
    images = [{"bytes": picture(n), "path": f"{n}.png"} for n in range(40)]
    write_parquet(
        root / "order.parquet",
        {"image": images, "label": [n % 3 for n in range(40)]},
        label=["tench", "goldfish", "shark"],
    )
    write_parquet(root / "vectors.parquet", {"image": images, "labels": list(map(vector, range(40)))})
    write_parquet(root / "missing.parquet", {"image": images, "label": [(0, 1, np.nan, 0)[n % 4] for n in range(40)]})


def make_cases(root):
    make_lists(root / "lists")
    make_folders(root)
    make_archives(root)
    return root
