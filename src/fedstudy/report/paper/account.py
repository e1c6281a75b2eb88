"""The sections that close the page: what the authors wrote about the study, and what its folder holds."""

from fedstudy.report.section import StudySection
from fedstudy.results.results_folder import TABLES


class About(StudySection):
    id, heading = "about", "About the study"

    @property
    def applies(self) -> bool:
        return bool(self.view.about)


class Files(StudySection):
    id, heading, link = "files", "Files in this folder", "Files"

    def tables(self) -> dict[str, str]:
        """Describes each table that the folder has, by its file."""
        folder = self.view.tables.folder
        return {table.file: table.description.replace("`", "") for table in TABLES if (folder / table.file).is_file()}

    @property
    def has_pictures(self) -> bool:
        return not self.view.real and any(view.schema.modality.gallery for view in self.views)
