"""Writes the reference pages that are made from the code: keys, commands, metrics and result tables.

Run it after changing a setting, a command, a metric or a table. The keys' meanings are in keys.toml.
"""

import json
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import typer

from fedstudy.cli.main import app
from fedstudy.data.cohort.simulate import Simulate
from fedstudy.data.history_keys import Event
from fedstudy.data.schema import Column, Schema
from fedstudy.data.source import Place, Source
from fedstudy.effect.effect_keys import EffectKeys
from fedstudy.evaluation.evaluation_settings import Evaluation, Explain
from fedstudy.hospital.policy import Policy
from fedstudy.models.regression.regression import Regression
from fedstudy.models.training import Training
from fedstudy.outcomes.amounts.amount_metrics import COUNT_METRICS, NUMBER_METRICS
from fedstudy.outcomes.classes.class_metrics import TWO_CLASS_METRICS as METRICS
from fedstudy.outcomes.classes.ordinal_outcome import ORDINAL_METRICS
from fedstudy.outcomes.survival.survival_metrics import survival_metrics
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.results.results_folder import TABLES
from fedstudy.results.tables.columns import METHOD, METRIC, NOTE, TRIAL, VARIANT
from fedstudy.study.catalogue import METHODS, MODELS
from fedstudy.study.privacy_settings import Privacy

DOCS = Path(__file__).parent
MEANINGS = tomllib.loads((DOCS / "keys.toml").read_text(encoding="utf-8"))

# Each table of a study file, with its settings or a catalogue of them. [select] has no settings class.
SETTINGS = {
    "data": Schema,
    "source": Source,
    "simulate": Simulate,
    "preprocess": Preprocess,
    "model": MODELS,
    "training": Training,
    "methods": METHODS,
    "evaluation": Evaluation,
    "effect": EffectKeys,
    "explain": Explain,
    "privacy": Privacy,
    "select": {},
    "policy": Policy,
}

# These tables share keys with another, under which they are listed once.
LISTED_ABOVE = {
    "data.criteria_columns": Column.model_fields,
    "data.omop.outcome": Event.model_fields,
    "data.omop.columns": Event.model_fields,
    "source.tables": Place.model_fields,
}

KEYS_OPENING = """\
# Keys

```toml
name = "Readmission"
seed = 1

[training]
rounds = 40
```

This sets `rounds`, which is listed below under `[training]`. A key with no default is unset until you give it.
[The study file](study-file.md) shows a whole example.

At the top of the file stand `name`, which is required, and `seed` (default `0`), from which every random draw derives.
[`[about]`](../how-to/write-a-paper.md), [`[keys]`](study-file.md#fingerprints-of-sites),
[`[networks]`](../how-to/frozen-networks.md#real-hospitals) and
[`[vary]` and `[variants]`](../how-to/scenarios.md) are described elsewhere.
"""

COMMANDS_OPENING = """\
# Commands

```sh
fedstudy run examples/own_files.toml --out quick --set evaluation.repeats=2
```

`python -m fedstudy` is the same as `fedstudy`, and `fedstudy --version` shows the release. Progress goes to standard
error. `--set` can be given several times. The exit status is 0 when the work is done, and 1 when it failed or was
stopped and can be [resumed](../how-to/resume.md). It is 2 when the study, data or command is wrong.

`--jobs` says [how many cores to use](../how-to/large-studies.md#cores). `--device auto` takes the first of CUDA,
Apple's MPS and the CPU that [can run the network](../how-to/devices.md). CUDA and MPS are untested.
"""

METRICS_OPENING = """\
# Metrics

```toml
[evaluation]
metric = "brier"
```

Every run reports all the metrics of its outcome. `evaluation.metric` names the one that verdicts are about, which is
the first unless it is set. They equal scikit-learn's, statsmodels' and R's. Higher is better, unless a metric says
otherwise. An undefined value is left empty, with the reason in `note`.
"""

CLASSES_CLOSING = """\
With two classes, the cases are the positive class. With more, `accuracy`, `mcc` and `loss` are as usual, `brier` is
summed over the classes, and the others are means over the classes, each against the rest. Those means cover the classes
that the test rows hold, and a class that is never predicted has a precision of 0.

AUROC, AUPRC and calibration are undefined when the test rows lack any class.
"""

SURVIVAL_CLOSING = """\
Each of `evaluation.horizons` has the last four, which are shown here for 365 days. They are
[weighted for censoring](../explanation/scoring-outcomes.md#survival).
"""

TABLES_OPENING = """\
# Result tables

This reads one of the CSV files in a [results folder](results-folder.md):

```python
import pandas as pd

summary = pd.read_csv("results/summary.csv")
print(summary.query("site == 'mean' and metric == 'auroc'"))
```

A table with no rows has no file. Text that a spreadsheet would run as a formula is written with a leading `'`, which
`fedstudy.load_results` removes. Every table starts with `variant`. These columns mean the same wherever they are not
described again:
"""


def _number(value):
    return f"{int(value):,}" if value == int(value) else str(value)


def _range(schema):
    if "minimum" in schema and "maximum" in schema:
        return f" from {_number(schema['minimum'])} to {_number(schema['maximum'])}"
    words = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to", "exclusiveMaximum": "below"}
    ends = [f"{word} {_number(schema[key])}" for key, word in words.items() if key in schema]
    return f" {' and '.join(ends)}" if ends else ""


def _literal(value):
    return f"`{json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)}`"


def _listing(items, last="or"):
    return f" {last} ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _values(schema, plural=""):
    """Says in words which values a JSON schema allows."""
    if "anyOf" in schema:
        return _listing([_values(one) for one in schema["anyOf"] if one.get("type") != "null"])
    if "enum" in schema or "const" in schema:
        return _listing([_literal(value) for value in schema.get("enum") or [schema["const"]]])
    if schema["type"] == "array":
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        size = "" if most is None else f"{most} " if least == most else f"{least or 'up'} to {most:,} "
        return f"list of {size}{_values(schema['items'], 's')}"
    return schema["type"].replace("object", "table") + plural + _range(schema)


def _nested(schema, definitions):
    """Returns the schema of the table of settings that a key holds, if it holds any."""
    for inner in (schema, *schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
        if isinstance(inner, dict) and "$ref" in inner:
            return definitions[inner["$ref"].rpartition("/")[2]]
    return None


def _tables(name, schema, definitions, skipped=()):
    """Yields a table's name, schema and plain keys, and then those of each table within it."""
    keys = {key: own for key, own in schema["properties"].items() if key not in skipped}
    nested = {key: inner for key, own in keys.items() if (inner := _nested(own, definitions))}
    yield name, schema, [key for key in keys if key not in nested]
    for key, inner in nested.items():
        yield from _tables(f"{name}.{key}", inner, definitions, LISTED_ABOVE.get(f"{name}.{key}", ()))


def _parent(kind, catalogue):
    """Returns the name of the model or method whose keys this one inherits, if there is one."""
    if issubclass(kind, Regression) and kind is not MODELS["logistic"]:
        return "logistic"  # the keys that all regressions share are listed there
    return next((name for name, other in catalogue.items() if other in kind.__mro__[1:]), None)


def key_tables():
    """Yields each table of settings as its dotted name, its JSON schema and its keys."""
    for table, settings in SETTINGS.items():
        if not isinstance(settings, dict):
            schema = settings.model_json_schema()
            yield from _tables(table, schema, schema.get("$defs"))
            continue
        yield table, {}, []
        for name, kind in settings.items():
            schema, parent = kind.model_json_schema(), _parent(kind, settings)
            inherited = settings[parent].model_fields if parent else ()
            yield from _tables(f"{table}.{name}", schema, schema.get("$defs"), ("type", *inherited))


def _entry(name):
    if name not in MEANINGS:
        raise LookupError(f'"{name}" has no meaning. Add a line for it to docs/keys.toml.')
    return MEANINGS[name]


def _key_line(table, schema, key):
    entry, own = _entry(f"{table}.{key}"), schema["properties"][key]
    entry = entry if isinstance(entry, dict) else {"meaning": entry}
    facts = [_values(own)]
    if key in schema.get("required", ()):
        facts.append("required")
    elif "default" in entry or own.get("default") is not None:
        facts.append(f"default {entry.get('default') or _literal(own['default'])}")
    return f"- **`{key}`** ({'; '.join(facts)}). {entry['meaning']}"


def _table_opening(table):
    top, _, name = table.partition(".")
    if table == "policy":
        return ["## A site's policy", _entry(table)]
    if not (isinstance(SETTINGS[top], dict) and name in SETTINGS[top]):
        return [f"{'###' if name else '##'} `[{table}]`", _entry(table)]
    kind, sentences = SETTINGS[top][name], [_entry(table)]
    parent = _parent(kind, SETTINGS[top])
    if parent and SETTINGS[top][parent].model_fields.keys() != {"type"}:
        sentences.append(f"It also takes the keys of `{parent}`.")
    if top == "methods":
        models = [f"`{model}`" for model, other in MODELS.items() if issubclass(other, kind.needs)]
        sentences += [f"It trains {_listing(models, 'and')}."] if 0 < len(models) < len(MODELS) else []
    return [f"### `{name}`", " ".join(sentences)]


def keys_page():
    blocks = [KEYS_OPENING]
    for table, schema, keys in key_tables():
        blocks += [*_table_opening(table), "\n".join(_key_line(table, schema, key) for key in keys)]
    return blocks


def commands(group=None, path="fedstudy"):
    """Yields each command with the words that call it."""
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def _spelling(command, parameter):
    hint = get_type_hints(command.callback)[parameter.name]
    choices = next((get_args(one) for one in (hint, *get_args(hint)) if get_origin(one) is Literal), ())
    value = parameter.metavar or "|".join(choices)
    return value if parameter.param_type_name == "argument" else f"{parameter.opts[0]} {value}".strip()


def _parameter_line(command, parameter):
    meaning = re.sub(r"\s*\[default: (.*)\]", r" The default is \1.", parameter.help).strip()
    if parameter.default:
        meaning += f" The default is `{parameter.default}`."
    return f"`{_spelling(command, parameter)}`: {meaning}"


def commands_page():
    """An argument or option that means the same in several commands is described once."""
    shown = {path: (command, [one for one in command.params if not one.hidden]) for path, command in commands()}
    uses = Counter(_parameter_line(command, one) for command, own in shown.values() for one in own)
    common = [line for line, count in uses.items() if count > 2]
    blocks = [COMMANDS_OPENING, "Several commands take these:", "\n".join(f"- {line}" for line in common)]
    for path, (command, own) in shown.items():
        usage = [_spelling(command, one) if one.required else f"[{_spelling(command, one)}]" for one in own]
        lines = [line for one in own if (line := _parameter_line(command, one)) not in common]
        blocks += [f"## {path.removeprefix('fedstudy ')}", f"`{' '.join([path, *usage])}`", command.help]
        blocks.append("\n".join(f"- {line}" for line in lines))
    return blocks


def _metric_lines(metrics):
    better = {1: "", -1: " Lower is better.", 0: " No verdict can be about it."}
    return "\n".join(
        f"- **`{name}`** is {metric.meaning or f'the {metric.title}'}.{better[metric.direction]}"
        + " `evaluation.margin` is a share of it." * metric.relative
        for name, metric in metrics.items()
    )


def metrics_page():
    return [
        METRICS_OPENING,
        *("## Classes", _metric_lines(METRICS), CLASSES_CLOSING),
        *("## Survival", _metric_lines(survival_metrics((365,), "days")), SURVIVAL_CLOSING),
        *("## Numbers", _metric_lines(NUMBER_METRICS)),
        *("## Counts", _metric_lines(COUNT_METRICS)),
        *("## Ordered classes", _metric_lines(ORDINAL_METRICS)),
    ]


def _column_lines(columns):
    return "\n".join(f"- `{column.name}`: {column.meaning}" for column in columns)


def tables_page():
    common = (VARIANT, METHOD, METRIC, *TRIAL, NOTE)
    blocks = [TABLES_OPENING, _column_lines(common)]
    for table in TABLES:
        names = _listing([f"`{column.name}`" for column in table.columns], "and")
        blocks += [f"## {table.file}", f"{table.description} Its columns are {names}."]
        blocks.append(_column_lines(column for column in table.columns if column not in common))
    return blocks


def pages():
    """Returns the text of each generated page, by its path."""
    made = {"keys": keys_page, "commands": commands_page, "metrics": metrics_page, "result-tables": tables_page}
    notice = "<!-- Written by docs/generate.py. Change that, keys.toml or the code, and run it again. -->"
    texts = {name: "\n\n".join(block.strip() for block in (notice, *page()) if block) for name, page in made.items()}
    return {DOCS / "reference" / f"{name}.md": f"{text}\n" for name, text in texts.items()}


if __name__ == "__main__":
    for page_path, page_text in pages().items():
        page_path.write_text(page_text, encoding="utf-8", newline="\n")
