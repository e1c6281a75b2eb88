"""What a study's training starts from: networks that can be built, and weights that can be had."""

import hashlib
from collections.abc import Iterator

from fedstudy.predict.model_folder import BASE, WEIGHTS
from fedstudy.problems import Problem
from fedstudy.study.pinning import embedding_problems
from fedstudy.study.study import Study, Variant

_SIZE = "preprocess.size"
# Building a network takes a second or so. Its problems are therefore kept, by its digest, width and outputs.
_BUILT: dict[tuple[str, int, int], list[Problem]] = {}


def _problems(variant: Variant, fetch: bool = False) -> Iterator[Problem]:
    for arm in variant.arms.values():
        model, key = arm.model, (arm.model.digest(), arm.pipeline(variant.schema).width, variant.schema.outcome.outputs)
        if key not in _BUILT:
            _BUILT[key] = list(model.unbuildable(*key[1:]))
        yield from _BUILT[key] or (model.unfetchable(key[1]) if fetch and not arm.is_given else ())


def too_small(variant: Variant) -> str:
    """Says why a candidate, which was tried at another size, cannot be used in the study, or returns ""."""
    return next((problem.cause for problem in _problems(variant) if problem.where == _SIZE), "")


def cannot_win(variant: Variant) -> dict[tuple[int, str], str]:
    """Returns the reason for each stage and candidate that does not fit the study's size."""
    selection = variant.selection
    if selection is None:
        return {}
    each = [(number, label) for number, stage in enumerate(selection.stages, 1) for label in stage.candidates]
    used = (one for one in selection.examples if not one.step.trying)
    return {key: cause for key, one in zip(each, used, strict=True) if (cause := too_small(one))}


def network_problems(study: Study, fetch: bool) -> Iterator[Problem]:
    """Yields the problems of every network that may be trained. Only the hub may `fetch` pretrained weights."""
    yield from dict.fromkeys(embedding_problems(study))
    seen = set()
    for variant in study.variants:
        barred, stages = cannot_win(variant), enumerate(variant.selection.stages if variant.selection else [], 1)
        usable = all(any((number, label) not in barred for label in stage.candidates) for number, stage in stages)
        for one in variant.possible:
            key = tuple((arm.model.model_dump_json(), arm.preprocess.digest()) for arm in one.arms.values())
            excused = bool(barred) and usable and not one.step.trying
            if (key, excused) not in seen:
                seen.add((key, excused))
                yield from (found for found in _problems(one, fetch) if not (excused and found.where == _SIZE))


def start_digests(study: Study) -> dict[str, str]:
    """Returns digests of the files that training starts from, which the study's hash knows only by name."""
    files = {}
    for variant in study.possible:
        for arm in variant.arms.values():
            if arm.model.weights_file and not arm.is_given:
                files[arm.model.weights_file.name] = arm.model.weights_file
            if earlier := arm.method.earlier_folder:
                files |= {f"{name} of {arm.name} in {variant.name}": earlier / name for name in (BASE, WEIGHTS)}
    digests = {}
    for name, path in files.items():
        with path.open("rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests
