"""Sends a finished run's results to the hospitals that took part."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from fedstudy.arrays import Array
from fedstudy.federation.failure import SiteError
from fedstudy.federation.remote import SharedModel, Tables
from fedstudy.files import named_folder
from fedstudy.predict.model_folder import CARD, WEIGHTS
from fedstudy.results.results_folder import TABLES
from fedstudy.results.run_record import RECORD, read_record
from fedstudy.runner.planning.deployment import Deployment


def send_back(deployment: Deployment, out: Path, sites: Collection[str]) -> dict[str, SiteError]:
    """Returns why each site that did not take them did not. A site gets the models of the variants that it is in."""
    record, variants, failed = read_record(out), deployment.study.variants, dict[str, SiteError]()
    for variant in variants:
        for arm in variant.arms:
            if ((home := named_folder(named_folder(out / "models", variant.name), arm)) / CARD).is_file():
                model = SharedModel(arm=arm, card=_bytes(home / CARD), weights=_bytes(home / WEIGHTS))
                own = [site for site in variant.origin.sites if site in sites and site not in failed]
                failed |= deployment.tell(variant, record.run, own, model)
    tables = {table.name: _bytes(out / table.file) for table in TABLES if table.file in record.digests}
    own = [site for site in sites if site not in failed]
    return failed | deployment.tell(variants[0], record.run, own, Tables(record=_bytes(out / RECORD), tables=tables))


def _bytes(path: Path) -> Array:
    return np.fromfile(path, dtype=np.uint8)
