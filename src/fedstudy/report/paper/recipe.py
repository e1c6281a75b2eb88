"""One arm's preprocessing, model and training, in sentences."""

from typing import Any

from fedstudy.models.imaging.image_network import PRETRAINED, RANDOM
from fedstudy.problems import counted, listing
from fedstudy.report.view import Arm
from fedstudy.report.words import metric_name

Settings = dict[str, Any]

_GAPS = {
    "median": "Missing numbers were filled with the median of the training rows, and categories with their commonest "
    "level there, or their median if they are ordered.",
    "mean": "Missing numbers were filled with the mean of the training rows, and categories with their commonest "
    "level there.",
    "declared": "Missing values were filled from the columns’ declared ranges and levels, with no look at the data.",
    "none": "Missing values were not imputed.",
}
_ENCODING = {
    "onehot": "Categories were one-hot encoded",
    "ordinal": "Categories were coded by the order of their levels",
    "target": "Categories were target-encoded, by cross-fitting within the training rows",
}
_SCALING = {
    "standard": "numbers were standardised by the training rows",
    "minmax": "numbers were scaled from 0 to 1",
    "declared": "numbers were scaled by their declared ranges",
    "none": "numbers were not scaled",
}
_INTENSITIES = {
    "network": "normalised by the network’s own channel means and SDs",
    "macenko": "stain-normalised by Macenko’s method",
    "standard": "standardised one by one",
    "none": "scaled from 0 to 1",
}
_DETECTORS = {"iqr": "the interquartile range", "zscore": "z-scores", "density": "density"}
_OPTIMISERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "stochastic gradient descent"}


def gaps(arm: Arm) -> str:
    return _GAPS.get(arm.settings["preprocess"].get("impute"), "")


def preprocessing(arm: Arm, categories: bool) -> str:
    own = arm.settings["preprocess"]
    if "impute" not in own:
        return _of_images(own)
    scaling = _SCALING[own["scale"]]
    texts = [f"{_ENCODING[own['encode']]}, and {scaling}." if categories else f"The {scaling}."]
    if own["outliers"]:
        texts.append(f"Outliers by {listing([_DETECTORS[one] for one in own['outliers']])} were not trained on.")
    if own["drop_correlated"]:
        texts.append(f"Of two columns correlated at {own['drop_correlated']:g} or more, the later was dropped.")
    return " ".join(texts)


def _of_images(own: Settings) -> str:
    window = f"windowed from {own['window'][0]:g} to {own['window'][1]:g}, " if own.get("window") else ""
    intensities = _INTENSITIES[own["normalise"]]
    if not own["spacing"]:
        return f"Pictures were {window}resized to {own['size']} × {own['size']} pixels and {intensities}."
    box = "the size of the largest" if own["size"] == "largest" else f"{_times(own['size'])} voxels"
    return (
        f"Scans were reoriented, resampled to {_times(own['spacing'])} mm, cropped to any mask after growing it by "
        f"{own['mask_margin']:.0%} of its radius, {window}{intensities} and padded to {box}."
    )


def _times(sides: list[float]) -> str:
    return " × ".join(f"{side:g}" for side in sides)


def model(arm: Arm) -> str:
    """A noun phrase."""
    own = arm.settings["model"]
    match own["type"]:
        case "mlp" if own["hidden"]:
            return f"a perceptron with {_layers(own['hidden'], 'hidden')}"
        case "mlp":
            return "a logistic regression, fitted by gradient descent"
        case "svm":
            return "a linear support vector machine"
        case "logistic":
            size = "chosen by marginal likelihood in the training rows" if own["l2"] == "auto" else f"of {own['l2']:g}"
            extras = [f"an L2 penalty {size}"] * bool(own["l2"])
            extras += ["an intercept for each site"] * own["site_intercepts"]
            return "a logistic regression" + (f" with {listing(extras)}" if extras else "")
        case "naive_bayes":
            return f"{'Gaussian' if own['kind'] == 'gaussian' else 'multinomial'} naive Bayes"
        case "boosting":
            dart = f", DART with dropout {own['dropout']:g}" if own["dropout"] else ""
            each = " at each site" * (arm.settings["method"]["type"] == "incremental")
            trees = f"{own['trees']:,}{each} of depth {own['depth']}"
            return f"gradient-boosted trees ({trees}, learning rate {own['learning_rate']:g}{dart})"
        case "cnn" | "resnet3d":
            return _image_network(own)
    return "the training rows’ class shares"


def _layers(units: list[int], kind: str) -> str:
    return f"{counted(len(units), f'{kind} layer')} of {listing(units, most=20)} ReLU units"


def _image_network(own: Settings) -> str:
    name = f"the network {own['name']} of the timm library" if "name" in own else f"a 3D ResNet-{own['depth']}"
    start = {RANDOM: "random weights", PRETRAINED: "pretrained weights", "medicalnet": "MedicalNet’s weights"}
    parts = [f"started from {start.get(own['weights'], 'the weights in ' + own['weights'])}"]
    parts += ["with its last two stages dilated as in MedicalNet"] if own.get("dilated") else []
    parts += [f"with a head of {_layers(own['head'], 'dense')}"] if own["head"] else []
    parts += [f"with dropout {own['dropout']:g}"] if own["dropout"] else []
    end = "first" if own["freeze"] > 0 else "last"
    parts += [f"with the {end} {abs(own['freeze'])} of its 4 stages frozen"] if own["freeze"] else []
    return ", ".join([name, *parts])


def training(arm: Arm) -> str:
    """Of a network."""
    own = arm.settings["training"]
    if "rounds" not in own:
        return ""
    alpha = f", alpha {own['focal_alpha']:g}" if own["focal_alpha"] else ""
    loss = {"focal": f"focal loss (gamma {own['focal_gamma']:g}{alpha})", "hinge": "hinge loss"}
    details = [f"learning rate {own['learning_rate']:g}"]
    details += [f"multiplied by {own['lr_decay']:g} each epoch"] * (own["lr_decay"] != 1)
    details += [f"weight decay {own['weight_decay']:g}"] if own["weight_decay"] else []
    texts = [
        f"It was trained on the {loss.get(own['loss'], 'cross-entropy')} by {_OPTIMISERS[own['optimizer']]} "
        f"({', '.join(details)}) in batches of {own['batch_size']:,}, for {counted(own['rounds'], 'round')} of "
        f"{counted(own['local_epochs'], 'epoch')}; a method without rounds had as many epochs in all."
    ]
    if (augment := own.get("augment")) and augment["probability"]:
        chance = f"each step with probability {augment['probability']:g}"
        texts.append(f"Training images were augmented with the preset “{augment['preset']}”, {chance}.")
    return " ".join(texts)


def choice(arm: Arm) -> str:
    """Of the epoch to keep."""
    own = arm.settings["training"]
    watched = own.get("keep_best") or (own.get("patience") and "loss")
    within = ""
    if own.get("keep_best_local") and own["local_epochs"] > 1 and "server_rate" in arm.settings["method"]:
        within = f" Within a round, each site sent its best epoch by validation {_figure(own['keep_best_local'])}."
    if not watched:
        return f"The weights at the end of training were kept.{within}" if "rounds" in own else ""
    stop = f", and training stopped after {counted(own['patience'], 'epoch')} without a gain" if own["patience"] else ""
    return f"The weights with the best validation {_figure(watched)} were kept{stop}.{within}"


def _figure(watched: str) -> str:
    """The loss here is the one that is trained on."""
    return "loss" if watched == "loss" else metric_name(watched)


def imbalance(arm: Arm) -> str:
    texts, balance = [], arm.balance
    if balance:
        matched = f", matched on {listing(balance['match'], most=20)}" if balance["match"] else ""
        how = "by SMOTE" if balance["method"] == "smote" else "by downsampling"
        risks = "were" if balance["prior_correction"] else "were not"
        texts.append(
            f"Each site’s training rows were balanced {how} to a ratio of {balance['ratio']:g} to 1{matched}, and "
            f"risks {risks} corrected back to the true prevalence."
        )
    if arm.settings["training"].get("class_weights"):
        texts.append("Classes were weighted inversely to their frequency, and risks were not recalibrated.")
    return " ".join(texts)
