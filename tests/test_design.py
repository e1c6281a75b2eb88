"""The seams stay closed, so that a new outcome, kind of data, model or method is a small change."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path
from typing import get_args

import grimp

import fedstudy
from fedstudy.methods.method import Role
from fedstudy.outcomes.counts import OutcomeKind
from fedstudy.study.catalogue import METHODS, MODELS

SOURCE = Path(fedstudy.__file__).parent
TREES = {path.relative_to(SOURCE).as_posix(): ast.parse(path.read_bytes()) for path in SOURCE.rglob("*.py")}
TEMPLATES = {path.name: path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.html")}

# These read what an earlier release stored, in that release's terms.
UPGRADING = "predict/model_upgrades", "predict/scrubbing", "study/study_upgrades"
# These use fedstudy as a user does.
USING = "extend", "testing/"


def files_with(found, but=()):
    return sorted(name for name, tree in TREES.items() if not name.startswith(but) and any(map(found, ast.walk(tree))))


def templates_with(pattern):
    code = {name: " ".join(re.findall(r"\{[{%].*?[%}]\}", text, re.DOTALL)) for name, text in TEMPLATES.items()}
    return sorted(name for name, text in code.items() if re.search(pattern, text))


def is_text(node, texts):
    return isinstance(node, ast.Constant) and node.value in texts


def branching_on(texts):
    """Finds a comparison, a case or a lookup table with these texts."""

    def found(node):
        if isinstance(node, ast.Dict):
            return sum(is_text(key, texts) for key in node.keys) > 1
        return isinstance(node, ast.Compare | ast.MatchValue) and any(is_text(one, texts) for one in ast.walk(node))

    return found


def test_only_the_outcomes_keys_read_the_classes():
    def reads(node):
        if isinstance(node, ast.Subscript):
            return is_text(node.slice, {"classes"})
        return isinstance(node, ast.Attribute) and node.attr == "classes" and isinstance(node.ctx, ast.Load)

    assert files_with(reads, but=(*UPGRADING, *USING)) == ["data/outcome_keys.py"]
    assert templates_with(r"\.classes\b") == []


def test_only_readers_and_drafts_name_a_kind_of_data():
    branches = branching_on({"table", "image", "volume"})
    assert "data/readers/reader.py" in files_with(branches)
    assert files_with(branches, but=("data/", "draft/", *USING)) + templates_with(r'== "(table|image|volume)"') == []


def test_nothing_outside_a_model_or_method_names_it():
    kinds = {kind.__name__ for kind in (*MODELS.values(), *METHODS.values())}
    branches = branching_on({*MODELS, *METHODS} - {*get_args(Role), *get_args(OutcomeKind)})

    def names(node):
        return branches(node) or (isinstance(node, ast.ImportFrom) and any(one.name in kinds for one in node.names))

    # A given model brings its own model and columns, so its method has a half that loads them.
    own = "models/", "methods/", "study/loading/given_loading.py"
    assert files_with(names, but=(*own, *UPGRADING, *USING)) == ["study/catalogue.py"]


def test_no_import_goes_in_a_circle():
    graph = grimp.build_graph("fedstudy", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(TREES)


def test_folders_are_small_and_no_file_name_is_used_twice():
    paths = [Path(name) for name in TREES if not name.endswith("__.py")]
    assert [folder for folder, files in Counter(path.parent for path in paths).items() if files > 14] == []
    assert [name for name, times in Counter(path.name for path in paths).items() if times > 1] == []
