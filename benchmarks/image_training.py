"""Training on pictures or scans, against the loop that a tutorial would give.

    python benchmarks/image_training.py pictures FOLDER [--name resnet18] [--size 64] [--batch 16]
    python benchmarks/image_training.py scans MANIFEST [--spacing 3 3 1]
    python benchmarks/image_training.py memory FOLDER [--tiles 100000]

Both sides have the same network, batch size, optimiser and augmentation, and all of the machine's cores. Each epoch
runs in turn with the other side's, and the median of each is reported. fedstudy's epoch is a whole round of a `pooled`
arm, with its checkpoint. Its decoding is timed apart, as is MONAI's caching.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tomlkit

from fedstudy.runner.planning.plan import plan_file
from fedstudy.runner.variant_run import run_plan


def study(folder, given, rounds, **tables):
    training = {"rounds": rounds, "local_epochs": 1, "batch_size": given.batch} | tables.pop("training")
    usual = {"name": "Speed", "simulate": {"sites": 1}, "methods": {"pooled": {}}, "evaluation": {"test": 0}}
    (folder / "study.toml").write_text(tomlkit.dumps(usual | tables | {"training": training}))
    return folder / "study.toml"


def picture_study(folder, given, rounds, data):
    classes = sorted(path.name for path in data.iterdir() if path.is_dir())
    return study(
        folder,
        given,
        rounds,
        data={"kind": "image", "classes": classes},
        source={"path": str(data.absolute())},
        preprocess={"size": given.size},
        model={"type": "cnn", "name": given.name, "weights": "random"},
        training={"augment": "basic"},
    )


def scan_study(folder, given, rounds, data):
    classes = sorted(pd.read_csv(data)["grade"].astype(str).unique())
    return study(
        folder,
        given,
        rounds,
        data={"kind": "volume", "label": "grade", "classes": classes},
        source={"path": str(data.absolute())},
        preprocess={"spacing": given.spacing, "size": given.box},
        model={"type": "resnet3d"},
        training={"augment": "extended"},
    )


def plain_pictures(given):
    import timm
    from torchvision import datasets, transforms

    steps = [
        transforms.Resize((given.size, given.size)),
        transforms.RandomCrop(given.size, padding=round(given.size / 10), padding_mode="symmetric"),
        transforms.RandomHorizontalFlip(),
        transforms.RandomVerticalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    pictures = datasets.ImageFolder(given.data, transforms.Compose(steps))
    return timm.create_model(given.name, num_classes=len(pictures.classes)), pictures, lambda batch: batch


def plain_scans(given):
    from monai import data, transforms
    from monai.networks.nets import resnet10

    both, table = ["image", "mask"], pd.read_csv(given.data)
    rows = [
        {key: given.data.parent / row[key] for key in both} | {"label": label}
        for row, label in zip(table.to_dict("records"), pd.factorize(table["grade"])[0], strict=True)
    ]
    turn = np.pi / 4
    steps = [
        transforms.LoadImaged(both, ensure_channel_first=True),
        transforms.Orientationd(both, "RAS", labels=None),
        transforms.Spacingd(both, given.spacing, mode=["bilinear", "nearest"]),
        transforms.CropForegroundd(both, "mask", margin=2),
        transforms.MaskIntensityd("image", mask_key="mask"),
        transforms.NormalizeIntensityd("image", nonzero=True),
        transforms.ResizeWithPadOrCropd("image", given.box),
        transforms.SelectItemsd(["image", "label"]),
        transforms.RandStdShiftIntensityd("image", 0.2, prob=1),
        transforms.RandGaussianNoised("image", prob=1, std=0.15, sample_std=False),
        transforms.RandZoomd("image", prob=1, min_zoom=0.8, max_zoom=1.2, mode="trilinear"),
        transforms.RandRotated("image", turn, turn, turn, prob=1),
        transforms.RandAffined("image", prob=1, translate_range=[20] * 3, padding_mode="zeros"),
        transforms.RandBiasFieldd("image", degree=3, coeff_range=(0, 0.1), prob=1),
        transforms.RandAdjustContrastd("image", prob=1, gamma=(0.8, 1.5)),
    ]
    scans = data.CacheDataset(rows, transforms.Compose(steps), progress=False)
    network = resnet10(
        n_input_channels=1, conv1_t_stride=2, bias_downsample=False, num_classes=table["grade"].nunique()
    )
    return network, scans, lambda batch: (batch["image"].as_tensor(), batch["label"])


def plain_loop(given, line):
    """In a process of its own, so that it has none of fedstudy's settings."""
    import torch

    began = time.perf_counter()
    network, data, unpack = (plain_pictures if given.what == "pictures" else plain_scans)(given)
    if given.what == "scans":
        from monai.data import DataLoader
    else:
        from torch.utils.data import DataLoader
    loader = DataLoader(data, batch_size=given.batch, shuffle=True, num_workers=given.workers)
    optimiser = torch.optim.Adam(network.parameters(), 0.001)
    line.send(time.perf_counter() - began)
    while line.recv():
        began, total = time.perf_counter(), 0.0
        for images, labels in map(unpack, loader):
            optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(network(images), labels)
            loss.backward()
            optimiser.step()
            total += loss.item() * len(labels)
        line.send((time.perf_counter() - began, total / len(data)))


def compare(given, folder):
    context = multiprocessing.get_context("spawn")
    line, theirs = context.Pipe()
    process = context.Process(target=plain_loop, args=(given, theirs))
    process.start()
    theirs.close()  # so that its death ends the wait
    setting_up, began = line.recv(), time.perf_counter()
    plan = plan_file(
        (picture_study if given.what == "pictures" else scan_study)(folder, given, given.epochs, given.data), {}
    )
    print(f"Imports and reading: plain {setting_up:.1f} s, fedstudy {time.perf_counter() - began:.1f} s")
    seconds, clock = {"plain": [], "fedstudy": []}, [time.perf_counter()]
    losses = {"plain": []}

    def after_each_round(variant, arm, done):
        if 0 < done < 1:
            seconds["fedstudy"].append(time.perf_counter() - clock[0])
            line.send(True)
            taken, loss = line.recv()
            seconds["plain"].append(taken)
            losses["plain"].append(loss)
        clock[0] = time.perf_counter()

    run_plan(plan, folder / "out", after_each_round)
    line.send(False)
    process.join()
    history = pd.read_csv(folder / "out" / "history.csv")
    losses["fedstudy"] = history.query("part == 'train' and metric == 'loss'")["value"].tolist()
    for name, each in seconds.items():
        print(f"{name}'s training loss went from {losses[name][0]:.3f} to {losses[name][-1]:.3f}")
        print(f"{name}: {statistics.median(each):.1f} s an epoch ({', '.join(f'{one:.1f}' for one in each)})")
    print(f"{statistics.median(seconds['plain']) / statistics.median(seconds['fedstudy']):.2f} times faster")


def memory(given, folder):
    """Every tile is a file of its own: a crop of one in FOLDER."""
    from PIL import Image

    sources, rng = sorted(given.data.glob("*/*")), np.random.default_rng(0)
    for at in range(given.tiles):
        source = sources[at % len(sources)]
        (folder / "tiles" / source.parent.name).mkdir(parents=True, exist_ok=True)
        with Image.open(source) as tile:
            box = (*rng.integers(0, 12, 2), *(np.array(tile.size) - rng.integers(0, 12, 2)))
            tile.crop(box).save(folder / "tiles" / source.parent.name / f"{at}.jpg")
    began = time.perf_counter()
    plan = plan_file(picture_study(folder, given, 1, folder / "tiles"), {})
    read = time.perf_counter()
    run_plan(plan, folder / "out")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1_024 / 1e9
    print(
        f"{given.tiles:,} tiles: read in {read - began:.0f} s, trained and saved in {time.perf_counter() - read:.0f} s"
    )
    print(f"Peak memory: {peak:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["pictures", "scans", "memory"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--name", default="resnet18")
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--spacing", type=float, nargs=3, default=[3.0, 3.0, 1.0])
    parser.add_argument("--box", type=int, nargs=3, default=[48, 64, 48])
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=0, help="of the plain loop's DataLoader")
    parser.add_argument("--tiles", type=int, default=100_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEDSTUDY_CACHE"] = scratch
        (memory if arguments.what == "memory" else compare)(arguments, Path(scratch))
