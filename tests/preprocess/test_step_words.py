"""What [preprocess], balancing and augmentation say of themselves."""

from fedstudy.data.modalities import PICTURES, SCANS
from fedstudy.data.schema import Schema
from fedstudy.preprocess.balance import Balance
from fedstudy.preprocess.images.augment import Augment
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.preprocess.step import FromSums

COLUMNS = {"age": {"type": "number"}, "ward": {"type": "category", "levels": ["a", "b", "c"]}}
TABLE = Schema.model_validate({"label": "y", "classes": ["no", "yes"], "columns": COLUMNS})
IMAGES = Schema.model_validate({"kind": "image", "classes": ["no", "yes"]})


def test_a_table_is_described_by_its_own_settings():
    settings = Preprocess(impute="mean", encode="ordinal", scale="minmax", outliers=["iqr"], drop_correlated=0.9)
    assert settings.describe(TABLE) == (
        "Categories were coded by the order of their levels, and numbers were scaled from 0 to 1. Outliers by the "
        "interquartile range were not trained on. Of two columns correlated at 0.9 or more, the later was dropped."
    )
    assert "mean of the training rows" in settings.describe_gaps()
    assert [bool(sentence) for sentence in settings.describe_rounding()] == [False, True]


def test_images_are_not_described_by_the_defaults_for_tables():
    pictures, scans = (Preprocess.model_validate(one.with_defaults({"size": 32})) for one in (PICTURES, SCANS))
    assert pictures.describe(IMAGES).startswith("Pictures were resized to 32 × 32 pixels")
    assert scans.describe(IMAGES).endswith("padded to 32 × 32 × 32 voxels.")
    assert (pictures.describe_gaps(), pictures.describe_rounding(), list(pictures.dp_problems())) == ("", ("", ""), [])


def test_balancing_and_augmentation_say_only_what_was_done():
    matched = Balance(ratio=2.0, match=["age"], prior_correction=False)
    assert "by downsampling to a ratio of 2 to 1, matched on age, and risks were not corrected" in matched.describe()
    assert matched.describe_how() == "by drawing controls matched on age, without replacement"
    assert "“histology”" in Augment(preset="histology").describe()
    assert Augment(probability=0.0).describe() == ""


def test_the_approval_names_the_sums_of_every_step_that_runs():
    class Silent(FromSums):
        def summarise(self, state, rows):
            return {}

        def update(self, state, sums):
            return state

    plain = Pipeline(TABLE, Preprocess(impute="mean")).discloses()
    settings = Preprocess(encode="target", drop_correlated=0.9)
    fuller = Pipeline(TABLE, settings, model_steps=lambda pipeline: [Silent()]).discloses()
    for sums in ("pairs of columns", "below round numbers", "decimal places", "by level and class", "other sums"):
        assert sums in fuller and sums not in plain
    assert Pipeline(TABLE, settings, private=True).discloses() == ""
