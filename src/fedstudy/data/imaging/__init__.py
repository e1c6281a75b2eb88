"""Pictures and scans: finding them, decoding them once, and the cache that holds them."""

from importlib.util import find_spec

from fedstudy.problems import Problem, StudyError

_LIBRARIES = "PIL SimpleITK monai nibabel opacus platformdirs pydicom skimage sklearn timm torch"


def require_imaging() -> None:
    if not all(map(find_spec, _LIBRARIES.split())):
        remedy = 'In the checkout, run: pip install ".[imaging]"'
        raise StudyError(Problem("data.kind", "Images and scans need the extra `imaging`.", remedy))


def require_slides() -> None:
    if not all(map(find_spec, ("openslide", "openslide_bin"))):
        remedy = 'In the checkout, run: pip install ".[slides]"'
        raise StudyError(Problem("data.slides", "Whole slides need the extra `slides`.", remedy))
