"""Says, for a paper's methods, what the networks were run on and in what precision."""

from collections.abc import Collection, Mapping

from fedstudy.federation.computing import Use
from fedstudy.problems import listing

_DONE = {"embedding": "Images were embedded", "training": "Networks were trained", "scoring": "Networks were scored"}


def describe_devices(used: Mapping[str, list[Use]], arms: Collection[str]) -> str:
    """Returns a sentence for each kind of work. Sites and arms are named only where they differ."""
    texts = []
    for work, done in _DONE.items():
        ways: dict[str, tuple[dict[str, None], dict[str, None]]] = {}
        for site, use in ((site, use) for site, uses in used.items() for use in uses if use.work == work):
            if (arm := use.arm.removeprefix("base of ")) in arms:
                its_sites, its_arms = ways.setdefault(_way(use), ({}, {}))
                its_sites[site] = its_arms[arm] = None
        by_site, by_arm = (len({frozenset(own[at]) for own in ways.values()}) > 1 for at in (0, 1))
        each = [
            way + f" at {listing([*sites], most=20)}" * by_site + f" for {listing([*its_arms], most=20)}" * by_arm
            for way, (sites, its_arms) in ways.items()
        ]
        texts += [f"{done} {'; and '.join(each)}."] * bool(each)
    return " ".join(texts)


def _way(use: Use) -> str:
    kind = {"cpu": "a CPU", "mps": "Apple’s MPS"}.get(use.device, "a GPU with CUDA")
    precision = "mixed precision (bfloat16)" if use.precision == "bfloat16" else "float32"
    return f"on {kind}{f' ({use.hardware})' * bool(use.hardware)} in {precision}"
