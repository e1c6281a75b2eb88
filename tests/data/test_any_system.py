"""What Windows and macOS need of the files that fedstudy writes, as far as any system can show it."""

import tomllib
from pathlib import Path, PureWindowsPath

import pandas as pd
import pytest

from fedstudy.data.readers.reader import read_source
from fedstudy.draft.init.table_study import draft_study
from fedstudy.files import folder_name, read_table, write_new, write_table, write_whole
from fedstudy.study.loading.load import load_study


@pytest.mark.parametrize("name", ["AUX", "con", "Nul.txt", "COM1", "lpt9 ", "Mary.", "a:b", "x\\y", "..", "é" * 200])
def test_a_folder_name_is_one_that_windows_takes(name):
    folder = folder_name(name)
    assert not PureWindowsPath(folder).is_reserved() and PureWindowsPath(folder).parts == (folder,)
    assert folder == folder.rstrip(". ") and set(folder).isdisjoint('<>:"/\\|?*') and len(folder.encode()) <= 255


def test_a_write_that_fails_leaves_nothing_beside_its_file(tmp_path):
    (tmp_path / "risks.csv" / "in the way").mkdir(parents=True)
    with pytest.raises(OSError, match=r"risks\.csv"):
        write_whole(tmp_path / "risks.csv", "id,risk\nP1,0.9\n")
    assert [path.name for path in tmp_path.iterdir()] == ["risks.csv"]


def test_a_table_is_utf_8_with_plain_line_ends_and_reads_back_after_windows_has_changed_them(tmp_path):
    path, table = tmp_path / "sites.csv", pd.DataFrame({"site": ["Zürich", "北京"], "n": [1, 2]})
    write_table(path, table)
    assert path.read_bytes() == "site,n\nZürich,1\n北京,2\n".encode()
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_table(path, ["site", "n"], ["n"]).to_dict("list") == table.to_dict("list")


def test_a_drafted_path_has_forward_slashes_and_leads_to_its_file(tmp_path):
    data, out = tmp_path / "Données de l'étude" / "new" / "aux cohort.csv", tmp_path / "studies" / "study.toml"
    data.parent.mkdir(parents=True)
    data.write_bytes(b"weight,died\r\n" + b"".join(b"%d.5,%d\r\n" % (50 + at * 7 % 41, at % 2) for at in range(120)))
    write_new(out, draft_study([data], "died", out).text)
    assert tomllib.loads(out.read_bytes().decode())["source"]["path"] == "../Données de l'étude/new/aux cohort.csv"
    origin = load_study(out).variants[0].origin
    assert Path(origin.source.path).samefile(data) and len(read_source(origin.data, origin.source).parsed.labels) == 120
