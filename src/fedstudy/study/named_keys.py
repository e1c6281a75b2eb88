"""[keys]: the fingerprint of each site's key for secure sums. The study's hash covers them."""

import re
import textwrap

from fedstudy.codes import code
from fedstudy.problems import suggest
from fedstudy.study.loading.findings import Findings, Table


def named_keys(document: Table, sites: list[str], findings: Findings) -> dict[str, str]:
    """Returns the fingerprints as `fedstudy site peers` shows them, in the order and spelling of `sites`."""
    spelt, found = {code(site): site for site in sites}, dict[str, str]()
    for name, written in findings.table("keys", document.get("keys", {})).items():
        where, digits = f"keys.{name}", re.sub(r"[\s:-]", "", written).lower() if isinstance(written, str) else ""
        key = " ".join(textwrap.wrap(digits[:32], 4))
        if code(name) not in spelt:
            findings.add(where, "The study has no such site.", suggest(name, sites) if sites else "Remove [keys].")
        elif not re.fullmatch("[0-9a-f]{32}", digits):
            remedy = "Copy the eight groups that `fedstudy site peers` shows at that site, in quotes."
            findings.add(where, "This is not a key's fingerprint.", remedy)
        elif (site := spelt[code(name)]) in found:
            findings.add(where, f'This is the same site as "{site}".', "Name each site once.")
        elif other := next((one for one, its in found.items() if its == key), None):
            findings.add(where, f"Site {other} has the same key.", "Ask both for `fedstudy site peers`.")
        else:
            found[site] = key
    return {site: found[site] for site in sites if site in found}
