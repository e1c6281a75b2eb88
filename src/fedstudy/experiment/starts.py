"""What a study's training starts from: networks that can be built, and weights that can be had."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace

from fedstudy.data.imaging import require_imaging
from fedstudy.experiment.joining import earlier_files
from fedstudy.models.image_network import ImageNetwork
from fedstudy.problems import Problem
from fedstudy.study.study import Study


def network_problems(study: Study, fetch: bool) -> Iterator[Problem]:
    """Of every network that may be trained. A site fetches nothing."""
    networks: dict[tuple[str, int, int], tuple[ImageNetwork, dict[str, None]]] = {}
    for variant in study.possible:
        for arm in variant.arms.values():
            if isinstance(arm.model, ImageNetwork):
                require_imaging()
                key = arm.model.digest(), arm.pipeline(variant.schema).width, len(variant.schema.classes)
                networks.setdefault(key, (arm.model, {}))[1][f"select {arm.stage}" if arm.stage else arm.name] = None
    for (_, width, classes), (network, users) in networks.items():
        for problem in network.readiness(width, classes, fetch):
            yield problem if len(networks) == 1 else replace(problem, where=f"{problem.where} (for {', '.join(users)})")


def start_digests(study: Study) -> dict[str, str]:
    """Of the files that it starts from, which its hash knows only by name."""
    files = {}
    for variant in study.possible:
        for arm in variant.arms.values():
            if isinstance(arm.model, ImageNetwork) and arm.model.weights_file:
                files[arm.model.weights_file.name] = arm.model.weights_file
            files |= {f"{path.name} of {arm.name} in {variant.name}": path for path in earlier_files(arm)}
    digests = {}
    for name, path in files.items():
        with path.open("rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests
