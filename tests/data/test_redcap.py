"""A REDCap export gives one record for each id, and gaps for what was never asked."""

import tomllib

import numpy as np
import pandas as pd
import pytest

from fedstudy.data.readers.reader import read_source, read_unlabelled
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.draft.init.table_study import draft_study
from fedstudy.problems import StudyError

GAP = np.nan
VISITS = """\
nr,redcap_event_name,redcap_repeat_instrument,redcap_repeat_instance,age,weight,intake_complete,crp,lab_complete,y
7,intake_arm_1,,,61,80,2,,,
7,intake_arm_1,lab,10,,,,30,2,
7,intake_arm_1,lab,2,,,,12,2,
7,week_4_arm_1,,,,78,2,,,1
3,intake_arm_2,,,47,,2,,,
3,week_4_arm_2,,,,66,2,,,0
5,intake_arm_1,,,80,91,2,,,
5,intake_arm_1,lab,1,,,,4,2,
"""


@pytest.fixture
def read(tmp_path):
    def parsed(text, *names, **keys):
        (tmp_path / "export.csv").write_text(text)
        schema = Schema(label="y", classes=[0, 1], columns={name: {"type": "number"} for name in names})
        return read_source(schema, Source(path=str(tmp_path / "export.csv"), **keys)).parsed

    return parsed


def test_events_and_instances_become_one_record(read):
    parsed = read(
        VISITS, "age", "weight", "crp@intake@first", "crp@intake@last", columns={"weight": {"from": "weight@intake"}}
    )
    np.testing.assert_array_equal(parsed.features, [[61, 80, 12, 30], [47, GAP, GAP, GAP], [80, 91, 4, 4]])
    assert parsed.labels.tolist() == [1, 0, -1]
    assert parsed.lines.tolist() == [2, 6, 8]


def test_a_frame_is_joined_too(read, tmp_path):
    read(VISITS, "age")
    schema = Schema(label="y", classes=[0, 1], columns={"age": {"type": "number"}})
    parsed = read_unlabelled(schema, Source(), pd.read_csv(tmp_path / "export.csv")).parsed
    assert parsed.features.tolist() == [[61], [47], [80]]
    assert parsed.ids.tolist() == ["7", "3", "5"]


def test_a_field_of_several_events_must_be_chosen(read):
    with pytest.raises(StudyError, match='`from`: "weight@intake" or "weight@week_4"'):
        read(VISITS, "age", "weight")


def test_visits_that_each_have_every_field_stay_rows(read):
    parsed = read("nr,redcap_event_name,x,y\n1,a_arm_1,5,0\n1,b_arm_1,6,1\n2,a_arm_1,7,0\n", "x")
    assert parsed.features.tolist() == [[5], [6], [7]]


def test_two_projects_in_one_file_are_refused(read):
    with pytest.raises(StudyError, match="comes twice, in rows 2 and 10"):
        read(VISITS + "7,intake_arm_1,,,33,50,2,,,\n", "age")


def test_boxes_of_a_form_that_was_never_filled_in_are_gaps(read):
    text = "nr,drugs___a,drugs___b,drugs_complete,y\n1,1,0,2,0\n2,0,0,2,1\n3,0,0,0,0\n4,0,1,0,1\n5,0,1,2,1\n"
    np.testing.assert_array_equal(read(text, "drugs___a").features[:, 0], [1, 0, GAP, 0, 0])


def test_where_nobody_marks_forms_complete_other_answers_show_that_they_were_filled_in(read):
    text = "nr,y,end_complete,pulse,drugs___a,drugs_complete\n1,0,0,70,1,0\n2,1,0,64,0,0\n3,0,0,,0,0\n"
    np.testing.assert_array_equal(read(text, "drugs___a").features[:, 0], [1, 0, GAP])


DICTIONARY = """\
Variable / Field Name,Form Name,Field Type,"Choices, Calculations, OR Slider Labels",Identifier?
nr,intake,text,,
locker,intake,text,,y
job,intake,dropdown,"10, <b>Farmer</b> | 20, Clerk, retired | 35, None",
y,outcome,radio,"1, Relapse | 2, Remission",
"""


def test_init_drafts_from_the_export_and_its_dictionary(tmp_path):
    rng = np.random.default_rng(0)
    intake = pd.DataFrame({"nr": range(100), "redcap_event_name": "intake_arm_1", "locker": rng.normal(size=100)})
    intake = intake.assign(job=rng.choice([10, 20, 35], 100), weight=rng.normal(80, 9, 100), intake_complete=2)
    later = intake[["nr"]].assign(
        redcap_event_name="week_4_arm_1", weight=intake.weight - 1, y=np.resize([1, 2, 2], 100)
    )
    pd.concat([intake, later]).to_csv(tmp_path / "export.csv", index=False)
    (tmp_path / "Trial_DataDictionary_2026.csv").write_text(DICTIONARY)

    study = tomllib.loads(draft_study([tmp_path / "export.csv"], "y", tmp_path / "study.toml").text)
    assert study["data"]["classes"] == ["Remission", "Relapse"]
    assert study["data"]["columns"] == {
        "job": {"type": "category", "levels": ["Farmer", "Clerk, retired", "None"]},
        "weight@intake": {"type": "number", "range": [0, 200]},
    }
    source = Source(**study["source"] | {"path": str(tmp_path / "export.csv")})
    parsed = read_source(Schema(**study["data"]), source).parsed
    np.testing.assert_array_equal(parsed.features.T, [intake.job.map({10: 0, 20: 1, 35: 2}), intake.weight])
    assert parsed.labels.tolist() == (2 - later.y).tolist()

    with pytest.raises(StudyError, match='--label: "weight@intake" or "weight@week_4"'):
        draft_study([tmp_path / "export.csv"], "weight", tmp_path / "study.toml")
    with pytest.raises(StudyError, match="not a REDCap data dictionary"):
        draft_study([tmp_path / "export.csv"], "y", tmp_path / "study.toml", dictionary=tmp_path / "export.csv")


def test_an_export_of_labels(read):
    text = (
        "Study number,Event Name,Age,Drugs (choice=Aspirin),Complete?,y,Complete?\n"
        "1,Intake (Arm 1: Usual care),61,Checked,Complete,,\n1,Week 4 (Arm 1: Usual care),,,,1,Complete\n"
        "2,Intake (Arm 2: New),47,Unchecked,Incomplete,,\n2,Week 4 (Arm 2: New),,,,0,Complete\n"
    )
    aspirin = {"from": "Drugs (choice=Aspirin)", "map": {"Checked": 1, "Unchecked": 0}}
    parsed = read(text, "age", "aspirin", columns={"aspirin": aspirin})
    np.testing.assert_array_equal(parsed.features, [[61, 1], [47, GAP]])
    assert parsed.labels.tolist() == [1, 0]


def test_columns_that_were_moved(read):
    text = (
        "drugs_form_complete,y,redcap_event_name,drugs___a,end_complete,record_id\n"
        "2,,a_arm_1,1,0,1\n,1,b_arm_1,,2,1\n0,,a_arm_1,0,2,2\n,0,b_arm_1,,2,2\n"
    )
    parsed = read(text, "drugs___a")
    np.testing.assert_array_equal(parsed.features[:, 0], [1, GAP])
    assert parsed.labels.tolist() == [1, 0]


@pytest.mark.parametrize(("last", "by"), [("south", "redcap_data_access_group"), ("", None)])
def test_init_takes_the_data_access_groups_for_sites_if_every_record_has_one(tmp_path, last, by):
    rng, groups = np.random.default_rng(0), ["north", "south"] * 49 + ["north", last]
    table = pd.DataFrame({"record_id": range(100), "redcap_data_access_group": groups})
    table.assign(age=rng.normal(60, 9, 100).round(), died=rng.integers(2, size=100)).to_csv(
        tmp_path / "e.csv", index=False
    )
    assert (
        tomllib.loads(draft_study([tmp_path / "e.csv"], "died", tmp_path / "s.toml").text)["simulate"].get("by") == by
    )
