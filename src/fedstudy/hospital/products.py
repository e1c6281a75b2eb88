"""Remembers on which rows a site has let exact cross products of its columns leave.

Two such totals differ by exactly the records that only one holds. Whichever patients make up that difference, one of
them may be alone in a level, whose row is then that patient's record. So they leave for one set of rows only.
"""

import hmac
from collections.abc import Mapping
from pathlib import Path

from fedstudy.hospital.kit_files import KitFile, changing

_FILE = "products.json"


class _Shown(KitFile):
    columns: dict[str, str] = {}  # by a column's name, a keyed digest of the values that it had


def first_products(kit: Path, key: bytes, columns: Mapping[str, bytes]) -> bool:
    """Returns whether no column's products have left on other values. If so, it remembers these values."""
    today = {name: hmac.digest(key, b"products " + values, "sha256").hex() for name, values in columns.items()}
    with changing(kit):
        shown = _Shown.read_or_new(kit / _FILE).columns
        if any(shown.get(name, digest) != digest for name, digest in today.items()):
            return False
        if not today.keys() <= shown.keys():
            _Shown(columns=shown | today).write(kit / _FILE)
        return True
