"""The study files of `fedstudy demo image` and `fedstudy demo volume`."""

IMAGE = """\
name = "Generated tiles in three simulated laboratories"

[about]
aim = "Does training together tell the two kinds of patch apart better than each laboratory training alone?"
data_sources = "Generated. Each tile has one planted patch, whose colour is its class. Explanations should point at it."

[data]
kind = "image"
classes = ["blue", "brown"]   # the last is the positive class

[source]
path = "tiles"                # a folder for each class
patient_pattern = '^P\\d+'     # one patient's tiles stay on one side of every split

[simulate]
sites = 3

[preprocess]
size = 64

[model]
type = "cnn"
name = "resnet10t"            # any of timm's networks, such as "resnet50"
weights = "random"            # "pretrained" is better on real images, and is downloaded once

[training]
rounds = 5
local_epochs = 1
batch_size = 8
learning_rate = 0.0005
keep_best = "loss"            # keep the round with the lowest validation loss
augment = { preset = "basic" }

[methods]
local = {}                    # each site alone
fedavg = {}                   # federated: only the model's weights travel

[evaluation]
test = 0.25                   # shares of each site's patients
validation = 0.15
metric = "accuracy"

[explain]
methods = ["gradcam", "hirescam", "lime"]
samples = 300                 # for LIME
"""

VOLUME = """\
name = "Generated scans in three simulated hospitals"

[about]
aim = "Can hospitals with different scanners grade a lesion by its texture together?"
data_sources = "Generated. Spacing, orientation and gain vary. Only a lesion's texture gives its phantom's grade."

[data]
kind = "volume"
label = "grade"
classes = ["low", "high"]     # the last is the positive class
patient = "patient"

[source]
path = "phantoms/manifest.csv"

[simulate]
sites = 3
holdout = 24                  # patients that no site trains on

[preprocess]
spacing = 1.25                # millimetres
mask_margin = 0.2
size = "largest"

[model]
type = "resnet3d"
depth = 10
weights = "random"            # or "medicalnet", which is downloaded once

[training]
rounds = 8
local_epochs = 1
batch_size = 4
learning_rate = 0.001
keep_best = "loss"            # keep the round with the lowest validation loss

[methods]
fedavg = {}                   # federated: only the model's weights travel
ensemble = { base = "fedavg", epochs = 2, freeze = 2 }

[evaluation]
test = 0
validation = 0.2
metric = "auroc"

[explain]
methods = ["gradcam", "hirescam"]
"""
