"""What a column's name says of it."""

import re

_PATIENT = r"patient(en)?|pat|pt|subject|subj|usubj|participant|person|individual|case|fall|record|study"
_ID = r"id|identifier|key|code|no|nr|nbr|num|number|nummer"
_PERSON = r"patient|pat|pt|first|last|full|given|family|middle|maiden|sur|fore|vor|nach|f|l"
_STAFF = r"doctor|physician|surgeon|nurse|clinician|gp"
_SYSTEMS = r"icd ?\d*(cm|pcs)?|icpc|drg|cpt|hcpcs|snomed|loinc|opcs\d?|ndc|rxnorm|meddra|fips"
_KINDS = r"code|type|category|disposition|source|race|ethnicity|religion|occupation|specialty|speciality"
_THINGS = (
    r"hospital|hosp|site|cent(er|re)|clinic|inst|institution|facility|ward|unit|department|provider|practice|region"
    r"|country|cntry|county|district|diagnosis|diagnose|diag|dx|procedure|cause|marital( status)?|insurance|payer"
    r"|language|blood group|ethnic group|histology|drug|zentrum|klinik"
)
# These mean a place or kind after any word, unlike "psa_diagnosis" or "sbp_clinic".
_ALWAYS_THINGS = (
    r"hospital|site|cent(er|re)|institution|facility|ward|department|provider|practice|region|country|county|district"
    r"|cause|payer|language|histology"
)
_WHICH = r"primary|main|principal|secondary|admission|admitting|discharge|study|treating|referring|fac|haupt"
_AMOUNT = r"count|n|number of|num of|days|years|age|score|weight|time|per|total"


def words_of(name: str) -> str:
    """Splits a name into words, so that 'PatientID' and 'patient_id' are both 'patient id'."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def patient_rank(name: str) -> int:
    """Rates how surely the name is that of a patient id: 0 not at all, 1 perhaps, 2 surely."""
    words = words_of(name)
    if re.fullmatch(rf"id|(case|fall|record|study) ?({_ID})", words):
        return 1
    if words in ("case", "fall", "record", "study"):
        return 0
    numbers = r"mrn|(unique ?)?pid|ssn|(nhs|medical record|hospital record) ?(no|number)"
    return 2 if re.fullmatch(rf"(\w+ )?({_PATIENT}) ?({_ID})|({_ID}) ?({_PATIENT})|{_PATIENT}|{numbers}", words) else 0


def is_id(name: str) -> bool:
    return bool(patient_rank(name) or re.search(r"\b(id|uuid|guid|mrn|identifier|accession)\b", words_of(name)))


def is_counter(name: str) -> bool:
    """Says whether the name could number the rows. So could many a measurement's, so the values must agree."""
    return bool(re.search(rf"({_ID}|index|row|rownames|unnamed \d+)$", words_of(name))) or not words_of(name)


def is_code(name: str) -> bool:
    """Says whether numbers under this name would stand for things, and measure nothing."""
    words = re.sub(r" ?\d+$", "", words_of(name))
    if re.search(rf"\b({_AMOUNT})\b", words):
        return False
    if re.fullmatch(rf"\w+ ({_ALWAYS_THINGS})( ({_ID}))?", words):
        return True
    return is_place_or_thing(words) or bool(re.search(rf"\b({_SYSTEMS})\b|\b({_KINDS})( id)?$", words))


def is_place_or_thing(name: str) -> bool:
    return bool(re.fullmatch(rf"(({_WHICH}) ?)?({_THINGS})( ?({_ID}))?", words_of(name)))


def is_given(name: str) -> bool:
    """Says whether the name is that of an amount of which a patient can have had none, such as a dose."""
    return bool(re.search(r"dos[ei]|given|received|infus|\b(units|gy|ml|packs?|cigs?|minutes|cost)\b", words_of(name)))


def is_age(name: str) -> bool:
    return bool(re.fullmatch(r"(age|alter|edad)( in)?( years| yrs| y)?", words_of(name)))


def is_sex(name: str) -> bool:
    return words_of(name) in ("sex", "gender", "male", "female", "geschlecht", "sexe", "sexo")


def is_personal(name: str) -> bool:
    people = rf"(({_PERSON}|{_STAFF}) ?)*(name|initials)|{_STAFF}"
    details = r"address|street|phone|telephone|mobile (no|number)|e ?mail|post ?code|postal code|zip(code)?|dob"
    words = words_of(name)
    return bool(re.fullmatch(people, words) or re.search(rf"\b({details}|birth ?date|date of birth)\b", words))


def is_note(name: str) -> bool:
    return bool(re.search(r"\b(notes?|comments?|remarks?|text|description|narrative)\b", words_of(name)))


def is_date(name: str) -> bool:
    return bool(re.search(r"dat(e|um)\b|\bdatetime\b|\btimestamp\b", words_of(name)))
