"""`fedstudy scrub`: rewrites saved models of format 1 without the values of patients."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fedstudy.federation.wire import WireError, encode
from fedstudy.files import write_whole
from fedstudy.models.model import Model
from fedstudy.models.predictor import Predictor
from fedstudy.models.trees.boosting import Boosting
from fedstudy.predict.model_folder import BASE, CARD, COPY_AGAIN, FORMAT, WEIGHTS, read_files, read_origin, write_card
from fedstudy.predict.model_upgrades import is_old, scrubbed
from fedstudy.problems import Problem, StudyError, listing

_OTHER_FILES = (
    "Only saved models are rewritten. Copies and backups of them, the tables and report of a results folder, and the "
    "checkpoints of an unfinished run stay as they are."
)


@dataclass
class Scrub:
    """What was done to the models under one path."""

    rewritten: dict[Path, str] = field(default_factory=dict)  # what was removed from each
    current: list[Path] = field(default_factory=list)  # those that needed nothing
    warnings: dict[str, None] = field(default_factory=dict)  # an ordered set
    problems: list[Problem] = field(default_factory=list)


def scrub(path: Path) -> Scrub:
    """Rewrites every old model under `path`. Each file is replaced whole, so after a crash it can be run again."""
    cards, done = sorted(filter(Path.is_file, path.rglob(CARD))), Scrub()
    if not cards:
        raise StudyError(Problem(str(path), "There is no saved model here.", "Name a model, results folder or kit."))
    for folder in (card.parent for card in cards):
        try:
            _rewrite(folder, done)
        except StudyError as error:
            done.problems += error.problems
        except WireError:
            done.problems.append(Problem(str(folder / BASE), "This is damaged.", COPY_AGAIN))
        except OSError as error:
            cause = f"This cannot be rewritten: {error.strerror}."
            done.problems.append(Problem(str(folder), cause, "Run this as the folder's owner."))
    if done.rewritten:
        done.warnings[_OTHER_FILES] = None
    return done


def _rewrite(folder: Path, done: Scrub) -> None:
    card, model, predictor = read_files(folder)
    if card.format == FORMAT and not is_old(predictor):
        done.current.append(folder)
        return
    if (folder / BASE).exists():
        write_whole(folder / BASE, encode(read_origin(folder)))
    write_whole(folder / WEIGHTS, encode(scrubbed(card.pipeline, model, predictor)))
    write_card(folder, card)
    held = {"extremes": "extreme", "exact medians": "middle"}
    lost = ["counts", "sums", *(name for name, array in held.items() if array in predictor.preprocessing)]
    done.rewritten[folder] = listing(lost)
    done.warnings |= dict.fromkeys(_warnings(model, predictor))


def _warnings(model: Model, old: Predictor) -> Iterator[str]:
    if "middle" in old.preprocessing:
        yield "Medians are now round numbers, so the risk of a row with a gap can move slightly. Other risks stay."
    if isinstance(model, Boosting):
        yield "Not mended: a tree may have a leaf of fewer than 5 patients. To be rid of those, run the study again."
    if "extreme" in old.preprocessing:
        yield (
            "Not mended: under scale = \"minmax\", the spacing of a tree's thresholds, or a network's weights beside "
            "the study's seed, can still hint at a column's range."
        )
    if "moment_1" in old.preprocessing:
        yield (
            "Not mended: the weight of a level that one or two patients have rests on them alone, and a model of very "
            "few patients describes them. Such levels are merged if you run the study again."
        )
