"""Pins a study's frozen networks: it gets each one, and writes its digest into the study's table [networks].

Loading a study never fetches anything, so a proposal cannot make a hospital do so.
"""

from collections.abc import Iterator
from importlib.util import find_spec

from fedstudy.data.imaging import require_imaging
from fedstudy.data.imaging.cache import usual_folder
from fedstudy.methods.method import Arm
from fedstudy.models.frozen.packed_network import KEY, Packed, keep, read_kept, read_packed, saved_at
from fedstudy.preprocess.images.network_pin import NetworkPin, network_name
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.problems import Problem, StudyError
from fedstudy.study.loading.load import resolve_study
from fedstudy.study.study import Study

# Building a network takes a second or so, so its number of features is kept, by its digest and side.
_FEATURES: dict[tuple[str, int], int] = {}


def embedding_arms(study: Study) -> list[Arm]:
    return [arm for variant in study.possible for arm in variant.arms.values() if arm.preprocess.embedding]


def pinned(study: Study, fetch_pinned: bool = True) -> Study:
    """Returns the study with every network pinned, and in this machine's cache. Raises StudyError if one is unusable.

    A hospital leaves out `fetch_pinned`, since it is sent the weights of a network that has a pin.
    """
    pins: dict[str, NetworkPin] = {}
    fetched: dict[tuple[object, ...], Packed] = {}
    for arm in (arm for arm in embedding_arms(study) if fetch_pinned or not arm.preprocess.network):
        settings, name = arm.preprocess, network_name(str(arm.preprocess.embedding))
        if (key := (settings.embedding, settings.network)) not in fetched:
            fetched[key] = _kept(arm)
        pin = _pin(fetched[key], settings)
        if settings.network and settings.network != pin:
            raise StudyError(Problem(f"networks.{name}", "This is not as the network is.", "Remove it."))
        if not settings.network and pins.setdefault(name, pin) != pin:
            raise StudyError(Problem(KEY, f"Two different networks are called {name}.", "Rename one."))
    if not pins:
        return study
    tables = study.document.get("networks", {}) | {name: pin.model_dump() for name, pin in pins.items()}
    return resolve_study(study.document | {"networks": tables}, {})


def _kept(arm: Arm) -> Packed:
    """Returns an arm's network, which it first gets and puts in the cache if it must."""
    require_imaging()
    from fedstudy.models.frozen.fetching import fetched_network

    cache, digest = usual_folder(), arm.preprocess.network and arm.preprocess.network.sha256
    if digest and (packed := read_kept(cache, digest)):
        return packed
    if not (digest and (folder := arm.method.saved_folder)):
        packed = fetched_network(str(arm.preprocess.embedding))
    elif not (packed := read_packed(path := saved_at(folder, digest), digest)):
        raise StudyError(Problem(str(path), "This is missing or damaged.", "Copy the model's whole folder again."))
    if digest and packed.digest != digest:
        cause = f"The study pins {digest[:12]}, and this network's digest is {packed.digest[:12]}."
        raise StudyError(Problem(KEY, cause, "Name the network that was pinned, or remove it from [networks]."))
    if not read_kept(cache, packed.digest):
        keep(cache, packed)
    return packed


def _pin(packed: Packed, settings: Preprocess) -> NetworkPin:
    """Raises StudyError unless the network runs on images that are prepared like this."""
    from fedstudy.models.frozen.frozen_module import built

    if (key := (packed.digest, settings.side)) not in _FEATURES:
        _FEATURES[key] = built(packed, settings.side).features
    pin = NetworkPin(sha256=packed.digest, features=_FEATURES[key], library=packed.layout["library"])
    if pin.sees_volumes and not settings.spacing:
        raise StudyError(Problem(KEY, "This network is for scans.", "Use one for pictures."))
    if not pin.sees_volumes and isinstance(settings.size, list) and len(set(settings.size)) > 1:
        cause = "A 2D network is shown a scan's slices as squares."
        raise StudyError(Problem("preprocess.size", cause, "Give their side in pixels, such as 224."))
    return pin


def embedding_problems(study: Study) -> Iterator[Problem]:
    """Yields why this machine could not embed for the study, without fetching anything."""
    for arm in embedding_arms(study):
        if (pin := arm.preprocess.network) is None:
            yield Problem(KEY, "The study does not pin this network.", "Ask for it to be proposed again.")
        elif not find_spec(pin.library):
            extra = "transformers" if pin.library == "transformers" else "imaging"
            yield Problem(KEY, f"This network needs {pin.library}.", f'In the checkout, run: pip install ".[{extra}]"')
