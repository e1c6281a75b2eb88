"""[data.slides]: how every site cuts its whole slides into tiles."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from fedstudy.settings import Settings

# Microns per pixel. A file that states more has a screen's or a printer's resolution, such as 72 to the inch.
FINEST, COARSEST = 0.05, 16.0
ENLARGEMENT = 1.25  # a slide may be this much coarser than the tiles, since "20×" is 0.45 to 0.55 on different scanners

NO_TISSUE = "no_tissue"  # a reason to leave a record out

Resolution = Annotated[float, Field(ge=FINEST, le=COARSEST)]


class Tiling(Settings):
    microns_per_pixel: Resolution = 0.5
    tile: Annotated[int, Field(ge=32, le=2_048)] = 224  # pixels a side
    most_tiles: Annotated[int, Field(ge=1, le=100_000)] = 500
    leave_out_ink: bool = True

    @model_validator(mode="before")
    @classmethod
    def _true_takes_the_defaults(cls, given: Any) -> Any:
        return {} if given is True else given

    @model_validator(mode="after")
    def _holds_a_cell(self) -> "Tiling":
        if self.microns < 16:
            raise ValueError("A tile would be under 16 microns wide, too small to tell tissue by. Raise `tile`.")
        return self

    @property
    def microns(self) -> float:
        """The side of a tile."""
        return self.microns_per_pixel * self.tile

    def describe(self) -> str:
        """Returns sentences for a paper's methods."""
        marks = "glass, dark borders and pen marks" if self.leave_out_ink else "glass, dark borders and ink on glass"
        return (
            f"Each site cut its whole slides, with OpenSlide, into tiles of {self.tile} × {self.tile} pixels at "
            f"{self.microns_per_pixel:g} microns per pixel that did not overlap. Tiles that were at least half tissue "
            f"were kept, and {marks} were left out. Of a slide with over {self.most_tiles:,} such tiles, that many "
            "were taken, spread evenly over the tissue."
        )
