"""The results that come back to a site: the report, its own page and the shared models."""

import shutil
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from fedstudy.federation.remote import SharedModel, Tables
from fedstudy.files import folder_name, write_whole
from fedstudy.hospital.consent.approval import Approval, approvals, folder_of
from fedstudy.hospital.guard import ENDED
from fedstudy.hospital.site_data import CACHE
from fedstudy.models.frozen.packed_network import read_kept, save_beside
from fedstudy.predict.model_folder import CARD, WEIGHTS
from fedstudy.predict.saved_model import load_model
from fedstudy.results.results_folder import TABLES, load_results
from fedstudy.results.run_record import RECORD, REPORT, read_record, write_record
from fedstudy.study.differences import differences
from fedstudy.study.scope import outside_study
from fedstudy.study.study import Study

OWN_PAGE, MODELS = "hospital.html", "models"
_RESULTS, _ARRIVING = "results", "arriving"


class Returned(NamedTuple):
    title: str
    run: str
    received: datetime
    folder: Path
    study: str  # its hash

    @property
    def models(self) -> list[Path]:
        return sorted(card.parent for card in (self.folder / MODELS).glob(f"*/*/{CARD}"))


def returned(kit: Path) -> list[Returned]:
    """Lists the results that the site has been sent, from the oldest to the newest."""
    found = (
        Returned(
            one.title,
            page.parent.name,
            datetime.fromtimestamp(page.stat().st_mtime).astimezone(),
            page.parent,
            one.study,
        )
        for one in approvals(kit)
        for page in (folder_of(kit, one.study) / _RESULTS).glob(f"*/{REPORT}")
    )
    return sorted(found, key=lambda one: one.received)


class Returns:
    """Takes in one run's results. Every path is made from the site's own copy of the study."""

    def __init__(self, kit: Path, approval: Approval, study: Study, run: str) -> None:
        home = folder_of(kit, approval.study)
        if not run or not (home / "runs" / run / ENDED).exists():
            raise outside_study("it brings the results of a run that did not end here")
        self._approval, self._study, self._run, self._cache = approval, study, run, kit / CACHE
        self._arriving, self._folder = home / "runs" / run / _ARRIVING, home / _RESULTS / run[:8]

    def keep_model(self, variant: str, model: SharedModel) -> None:
        arms = [one.arms for one in self._study.variants if one.name == variant]
        if not (arms and model.arm in arms[0]):
            raise outside_study("it brings another model")
        folder = self._arriving / MODELS / folder_name(variant) / folder_name(model.arm)
        write_whole(folder / WEIGHTS, model.weights.tobytes())
        write_whole(folder / CARD, model.card.tobytes())
        try:
            # Under [select], the winner's network may be another than the first candidate's.
            if (pin := load_model(folder).pipeline.settings.network) and read_kept(self._cache, pin.sha256):
                save_beside(folder, self._cache, pin.sha256)
        except BaseException:
            shutil.rmtree(folder)
            raise

    def keep_pages(self, sent: Tables) -> Path:
        """Writes the pages, and returns the folder that now holds them and the models."""
        from fedstudy.report.page import write_report  # slow to import
        from fedstudy.report.paper.site_page import site_page

        folder, files = self._arriving, [table.file for table in TABLES if table.name in sent.tables]
        write_whole(folder / RECORD, sent.record.tobytes())
        record, unsaid = read_record(folder), dict[str, object](about={})
        if record.run != self._run or differences(record.study | unsaid, self._study.resolved() | unsaid):
            raise outside_study("it brings the results of another study")
        # A digest's name is a path, which the hub may not choose.
        digests = {name: record.digests.get(name, "") for name in files}
        write_record(folder, record.model_copy(update={"digests": digests}))
        for table in (table for table in TABLES if table.file in files):
            write_whole(folder / table.file, sent.tables[table.name].tobytes())
        write_report(results := load_results(folder))
        write_whole(folder / OWN_PAGE, site_page(results, self._approval.site))
        # The tables are the hub's own bytes, which a spreadsheet could run.
        for name in (RECORD, *files):
            (folder / name).unlink()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.parent.mkdir(exist_ok=True)
        return folder.rename(self._folder)
