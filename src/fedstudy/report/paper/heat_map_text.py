"""Which heat maps were drawn. That depends on the network and the size of its input, so the galleries are asked."""

from fedstudy.explain.pictures.gallery import PICTURES, galleries
from fedstudy.files import folder_name
from fedstudy.problems import listing
from fedstudy.report.view import View

_OF_LAST = {"gradcam": "Grad-CAM", "hirescam": "HiResCAM"}
_OF_EARLIER = _OF_LAST | {"gradcam": "XGrad-CAM"}


def described(view: View) -> str:
    asked = [name for name in _OF_LAST if name in view.settings["explain"]["methods"]]
    if not asked:
        return ""
    last = f"{listing([_OF_LAST[name] for name in asked])} on the network’s last feature map"
    earlier = (
        f"{listing([_OF_EARLIER[name] for name in asked])} on the network’s deepest feature map with seven cells "
        "across, or else its finest, averaged over slightly shifted copies of the image"
    )
    drawn = {index.last_map for _, index in galleries(view.tables.folder / PICTURES / folder_name(view.name))} - {None}
    if len(drawn) == 1:
        return f"Signed heat maps were drawn by {last if True in drawn else earlier}."
    # Arms differ, or the galleries stayed at the hospitals.
    return f"Signed heat maps were drawn by {last} or, where that had under seven cells across, by {earlier}."
