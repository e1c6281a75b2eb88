"""What a study's images look like, and how they are shared among the sites."""

from fedstudy.report.classification.class_plots import class_counts, tumour_positions
from fedstudy.report.figures.canvas import Picture
from fedstudy.report.section import Section
from fedstudy.report.view import View


class Images(Section):
    id = "images"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.heading = f"The {view.schema.modality.plural}"

    @property
    def applies(self) -> bool:
        return bool(self.view.schema.modality.gallery)

    def draw(self) -> list[Picture]:
        return [class_counts(self.view), *tumour_positions(self.view)]
