"""Devices are tried before they are used, and what was used is recorded.

Without a GPU, torch is made to claim one. The errors that follow are its own.
"""

import json

import numpy as np
import pytest
import torch
from images import scan_study, tile_study
from torch.overrides import TorchFunctionMode

import fedstudy
from fedstudy.arrays import stack
from fedstudy.federation.computing import Use
from fedstudy.federation.failure import RefusedError, memory_code
from fedstudy.federation.serving import failure_of
from fedstudy.models.imaging import device
from fedstudy.models.imaging.cnn import Cnn
from fedstudy.models.imaging.device import device_for, using_device
from fedstudy.models.imaging.image_scoring import scoring_module
from fedstudy.models.imaging.resnet3d import Resnet3d
from fedstudy.models.neural.network import Start
from fedstudy.models.training import Training
from fedstudy.problems import RunError, StudyError
from fedstudy.report.paper.device_text import describe_devices

GPUS = [name for name in device._present() if name != "cpu"]
# No machine has both kinds.
LACKING = "cuda:0" if "mps" in GPUS else "mps"
TINY = Cnn(name="test_resnet", weights="random")


@pytest.fixture
def claimed(monkeypatch):
    monkeypatch.setattr(device, "_present", lambda: [LACKING, "cpu"])


class Failing(TorchFunctionMode):
    """Raises an error from one function, the first time or always."""

    def __init__(self, function, error, times=np.inf):
        super().__init__()
        self.function, self.error, self.times = function, error, times

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is self.function and self.times:
            self.times -= 1
            raise self.error
        return func(*args, **kwargs or {})


def tiny_weights():
    return TINY.start(32, 1, np.random.default_rng(0))


def test_auto_passes_over_a_device_that_cannot_run_the_network_and_says_so_once(claimed):
    told = []
    with using_device("auto", told.append):
        assert [scoring_module(TINY, tiny_weights()).mean.device.type for _ in range(2)] == ["cpu", "cpu"]
    assert len(told) == 1 and told[0].startswith(f"{LACKING} cannot run this network for scoring, so the next")


def test_a_named_device_that_cannot_run_the_network_is_an_error(claimed):
    words = f"--device: {LACKING} cannot run this network for training. Torch says: .* Use auto or cpu"
    with pytest.raises(StudyError, match=words), using_device(LACKING):
        TINY.trainer(Start(stack([tiny_weights()]), Training()))
    assert failure_of(RefusedError("device", "the detail")).model_dump() == {"code": "device", "subjects": []}


def test_a_fault_that_shows_only_when_a_result_is_fetched_is_found(monkeypatch):
    """The meta device takes every call, as a GPU does, and has no numbers to give back."""
    monkeypatch.setattr(device, "_present", lambda: ["meta", "cpu"])
    monkeypatch.setattr(device, "Use", lambda **fields: fields)
    with using_device("auto", (told := []).append):
        assert device_for("scoring", "a sum", lambda where: float(torch.ones(2, device=where).sum())).type == "cpu"
    assert "meta" in told[0]


@pytest.mark.parametrize(
    ("function", "work"),
    [
        (torch.autograd.backward, "training"),
        (torch.autograd.grad, "explaining"),
        pytest.param(torch.nn.functional.grid_sample, "training", marks=pytest.mark.slow),
        pytest.param(torch.conv3d, "scoring", marks=pytest.mark.slow),
    ],
)
def test_the_rehearsal_goes_through_the_layers_the_backward_pass_and_the_augmentation(monkeypatch, function, work):
    """A first device is the CPU under another name, so that it runs all but one function."""
    monkeypatch.setattr(device, "_present", lambda: ["mps", "cpu"])
    monkeypatch.setattr(device, "_prepared", lambda name: torch.device("cpu"))
    network, side = (TINY, 32) if function in (torch.autograd.backward, torch.autograd.grad) else (Resnet3d(), 0)
    weights, told = network.start(side, 1, np.random.default_rng(0)), []

    def work_once():
        with using_device("auto", told.append):
            if work == "training":
                return network.trainer(Start(stack([weights]), Training(augment="basic"))).weights()
            return stack(
                [{name: part.numpy() for name, part in scoring_module(network, weights, work).state_dict().items()}]
            )

    assert all((after[0] == weights[name]).all() for name, after in work_once().items()) and not told
    with Failing(function, NotImplementedError("It is not there. If you want it, vote."), times=1):
        work_once()
    assert told == [f"mps cannot run this network for {work}, so the next device is used. Torch says: It is not there."]


def test_memory_that_runs_out_is_told_from_other_errors():
    for allocate in (lambda: torch.empty(2**60, dtype=torch.uint8), lambda: np.empty(2**60, np.uint8)):
        with pytest.raises((RuntimeError, MemoryError)) as caught:
            allocate()
        assert failure_of(caught.value).code == "memory"
        with pytest.raises(StudyError, match=r"ran out of memory. Close other programs"), using_device("cpu"):
            allocate()
    of_gpus = [
        torch.OutOfMemoryError("Tried to allocate 2.00 GiB."),
        RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB, other allocations: 1 GB)."),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ]
    assert set(map(memory_code, of_gpus)) == {"gpu-memory"}
    assert memory_code(RuntimeError("shapes differ")) is memory_code(ValueError("CUDA out of memory")) is None


def test_a_full_gpu_is_not_left_for_the_cpu(claimed):
    weights, full = tiny_weights(), Failing(torch.Tensor.to, torch.OutOfMemoryError("CUDA out of memory."))
    with pytest.raises(StudyError, match=r"The GPU ran out of memory. Stop other programs"), using_device("auto"), full:
        scoring_module(TINY, weights)


def test_the_methods_name_sites_and_arms_only_where_they_differ():
    gpu = Use(arm="a", work="training", device="cuda:0", hardware="A100", precision="bfloat16")
    cpu = Use(arm="a", work="training", device="cpu", hardware="x86_64", precision="float32")
    assert (
        describe_devices({"north": [cpu], "south": [cpu]}, ["a"])
        == "Networks were trained on a CPU (x86_64) in float32."
    )
    assert describe_devices({"north": [gpu], "south": [cpu]}, ["a"]) == (
        "Networks were trained on a GPU with CUDA (A100) in mixed precision (bfloat16) at north; "
        "and on a CPU (x86_64) in float32 at south."
    )
    both = {"north": [gpu, cpu.model_copy(update={"arm": "b"})]}
    assert describe_devices(both, ["a", "b"]).endswith("(bfloat16) for a; and on a CPU (x86_64) in float32 for b.")
    assert "GPU" not in describe_devices(both, ["b"])


@pytest.mark.slow
def test_a_run_that_falls_back_and_runs_out_of_memory_is_resumed_and_recorded(tmp_path, claimed):
    study = tile_study(tmp_path, training={"precision": "float32"}, methods={"fedavg": {}, "pooled": {}})
    full = Failing(torch.autograd.backward, torch.OutOfMemoryError("CUDA out of memory."))
    with pytest.raises(RunError, match=r"site1 failed: its GPU ran out of memory. .* lower training.batch_size"), full:
        fedstudy.run(study, tmp_path / "out", device="cpu")
    with pytest.raises(RunError, match="Site site1 failed: the device that --device names there cannot run"):
        fedstudy.run(study, tmp_path / "out", device=LACKING, on_event=lambda event: None)
    with pytest.warns(UserWarning, match=f"{LACKING} cannot run this network for training"):
        folder = fedstudy.run(study, tmp_path / "out").folder
    used = json.loads((folder / "run.json").read_text(encoding="utf-8"))["devices"]["main"]
    trained = {site: [use for use in uses if use["work"] == "training"] for site, uses in used.items()}
    assert {site: [use["arm"] for use in uses] for site, uses in trained.items()} == {
        "site1": ["fedavg"], "site2": ["fedavg"], "site3": ["fedavg"], "holdout": [], "pooled": ["pooled"],
    }  # fmt: skip
    assert {(use["device"], use["precision"], *use["passed_over"]) for use in used["site1"]} == {
        ("cpu", "float32", LACKING)
    }
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "Networks were trained on a CPU (" in page and f"could not run a network on {LACKING}, and used cpu" in page
    with pytest.raises(StudyError, match="cannot run this network for scoring"), using_device(LACKING):
        fedstudy.load_model(folder / "models/main/fedavg").predict(tmp_path / "tiles")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*GPUS[:1], "cpu"])
@pytest.mark.parametrize("write", [tile_study, scan_study])
def test_each_device_of_this_machine_trains_and_predicts_as_the_cpu_does(tmp_path, name, write):
    """On a machine with a GPU this runs there too, in the precision that `auto` takes."""
    folder = fedstudy.run(write(tmp_path, training={"augment": "basic"}), tmp_path / "out", device=name).folder
    used = json.loads((folder / "run.json").read_text(encoding="utf-8"))["devices"]["main"]["site1"]
    precision = "bfloat16" if device.has_fast_bfloat16(torch.device(name)) else "float32"
    found = {(use["work"], use["device"], use["precision"]) for use in used}
    assert found >= {("training", name, precision), ("scoring", name, "float32")}
    model, images = fedstudy.load_model(folder / "models/main/fedavg"), next(tmp_path.glob("*/manifest.csv"), None)
    with using_device(name):
        theirs = model.predict_proba(images or tmp_path / "tiles")
    with using_device("cpu"):
        np.testing.assert_allclose(theirs, model.predict_proba(images or tmp_path / "tiles"), atol=1e-4)


if GPUS[:1] == ["cuda:0"]:

    @pytest.mark.slow
    def test_cudas_own_error_is_taken_for_its_memory():
        with pytest.raises(StudyError, match="The GPU ran out of memory"), using_device("cuda"):
            torch.empty(2**45, device="cuda")
