"""Units of measurement as headers and studies spell them, and the factors between them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from fedstudy.draft.names import words_of

_PREFIXES = {"": 1, "k": 1e3, "d": 0.1, "c": 0.01, "m": 1e-3, "u": 1e-6, "mc": 1e-6, "n": 1e-9, "p": 1e-12, "f": 1e-15}
_METRIC = {"g": "mass", "mol": "amount", "l": "volume", "m": "length", "u": "activity", "iu": "activity"}
_NAMED: dict[str, dict[str, float]] = {
    "mass": {"gram grams": 1, "kilogram kilograms kgs": 1e3, "lb lbs pound pounds": 453.59237, "oz": 28.349523},
    "length": {"metre metres meter meters": 1, "in inch inches": 0.0254, "ft feet": 0.3048},
    "area": {"m2": 1, "cm2": 1e-4, "mm2": 1e-6},
    "volume": {"cc cm3": 1e-3, "mm3": 1e-6},
    "time": {
        "y yr yrs year years jahre": 365.25,
        "mo mos month months monate": 365.25 / 12,
        "wk wks week weeks wochen": 7,
        "d day days tage": 1,
        "h hrs hour hours": 1 / 24,
        "min mins minute minutes": 1 / 1440,
        "s sec seconds": 1 / 86400,
        "ms msec": 1 / 86400e3,
    },
    "pressure": {"mmhg": 1, "kpa": 7.50062, "cmh2o": 0.735559},
    "share": {"% pct percent": 0.01, "fraction proportion": 1},
    "rate": {"bpm /min": 1},
    # These differ by an offset too, so no factor converts them.
    "celsius": {"c °c degc celsius": 1},
    "fahrenheit": {"f °f degf fahrenheit": 1},
}
# As often part of a name as a unit: vitamin_d, pressure_min.
_ALSO_WORDS = re.compile(r".|in|min|pm|dm|cu|fu|fl|pl|cl|nl|dg|ng|pg|ms|mo|day|week|month|year|hour|fraction")

# Grams to a mole. Urea nitrogen and phosphate are weighed as the element, and haemoglobin as one chain.
_MOLAR_MASSES = {
    r"gluc|\bglu\b|sugar": 180.16,
    r"\bcrea": 113.12,
    r"bili": 584.66,
    r"chol|\b[hl]dl\b": 386.65,
    r"\btrig": 885.7,
    r"\bbun\b|urea nitrogen": 28.014,
    r"\burea\b": 60.06,
    r"\buric\b|\burate\b": 168.11,
    r"calcium": 40.078,
    r"magnesium": 24.305,
    r"phosph(ate|orus)": 30.974,
    r"\biron\b": 55.845,
    r"lactate": 90.08,
    r"ha?emoglobin|\bhg?b\b": 16114.5,
}
_USUAL = "years months weeks days hours minutes kg g lb m cm mm inches mmHg kPa % fraction L mL"
_USUAL += " mg/dL g/dL g/L mg/L mmol/L µmol/L ng/mL nmol/L"


@dataclass(frozen=True)
class Unit:
    kind: str  # such as "mass/volume"
    size: float


_UNITS = {prefix + base: Unit(kind, size) for base, kind in _METRIC.items() for prefix, size in _PREFIXES.items()} | {
    word: Unit(kind, size) for kind, sizes in _NAMED.items() for words, size in sizes.items() for word in words.split()
}


def _plain(text: str) -> str:
    folded = unicodedata.normalize("NFKC", text.replace("º", "°")).casefold().replace("μ", "u").replace("^", "")
    return "".join(folded.removeprefix("in ").replace(" per ", "/").split())


def read_unit(text: str) -> Unit | None:
    """Reads a unit such as mg/dL, which a header may have to spell as mg_dl or mgdl."""
    plain = _plain(text)
    if plain in _UNITS:
        return _UNITS[plain]
    for at in range(1, len(plain)):
        above, below = _UNITS.get(plain[:at]), _UNITS.get(plain[at:].lstrip("/_."))
        if above and below and (plain[at] == "/" or (at > 1 and below.kind in ("volume", "area")) or plain[at] in "_."):
            return Unit(f"{above.kind}/{below.kind}", above.size / below.size)
    return None


def factor(given: str, wanted: str, names: Sequence[str]) -> float | None:
    """Returns the factor that turns `given` into `wanted`, if that is known. `names` may tell the substance."""
    if _plain(given) == _plain(wanted):
        return 1.0
    one, other = read_unit(given), read_unit(wanted)
    if one is None or other is None:
        return None
    ratio = one.size / other.size
    if one.kind != other.kind:
        words = " ".join(map(words_of, names))
        mass = next((mass for pattern, mass in _MOLAR_MASSES.items() if re.search(pattern, words)), None)
        if mass is None or {one.kind, other.kind} != {"mass/volume", "amount/volume"}:
            return None
        ratio *= mass if one.kind == "amount/volume" else 1 / mass
    return float(f"{ratio:.6g}")


def usual_factors(wanted: str | None, names: Sequence[str]) -> dict[float, str]:
    """Returns the likeliest factors to `wanted` with the unit that each is from, or else powers of ten."""
    found: dict[float, str] = {}
    for unit in _USUAL.split():
        if wanted and (size := factor(unit, wanted, names)) and size != 1:
            found.setdefault(size, unit)
    return found or {10.0**power: "" for power in (3, 2, 1, -1, -2, -3)}


def split_unit(name: str, expected: str | None) -> tuple[str, str | None]:
    """Splits 'Weight (kg)' or 'weight_kg' into the name and the unit."""
    if bracket := re.fullmatch(r"(.+?)\s*[(\[]\s*([^()\[\]]+?)\s*[)\]]", name):
        stem, unit = bracket.groups()
        if read_unit(unit) or "/" in unit or (expected and _plain(unit) == _plain(expected)):
            return stem, unit
    wanted = read_unit(expected) if expected else None
    for gap in re.finditer(r"[\s_.,]+(in[\s_]+)?|(?<=[a-z])(?=[A-Z%])", name):
        stem, unit = name[: gap.start()], name[gap.end() :]
        found = read_unit(unit)
        if not (stem and found):
            continue
        kinds = {found.kind, wanted.kind if wanted else None}
        expected_kind = len(kinds) == 1 or kinds == {"celsius", "fahrenheit"}
        if unit == "%" or not _ALSO_WORDS.fullmatch(unit.casefold()) or expected_kind:
            return stem, unit
    return name, None
