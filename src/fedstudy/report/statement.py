"""What a section adds to the methods text, the checklist and the model cards."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

# The methods text has the first seven, in this order, with "analyses" as a paragraph of its own. The checklist has
# them all, each under the items that name it. A model card has the first five, and "cautions" under its limits.
Topic = Literal[
    "outcome",  # what was predicted, and how it was followed up
    "predictors",
    "gaps",  # missing values
    "preprocessing",
    "model",  # its terms and penalties, and how it was fitted
    "analyses",  # whatever was estimated or tested beside the models' performance
    "statistics",  # intervals and tests of that performance
    "by_site",  # how differences between sites were allowed for, and where they are shown
    "characteristics",  # where the patients are described
    "saved",  # where the full model is given
    "cautions",  # limitations
]


class Statement(NamedTuple):
    """Whole sentences in the past tense, which follow what the report already says on their topic."""

    topic: Topic
    text: str
    arms: Sequence[str] = ()  # if it is true of some arms only, so that the others' model cards leave it out
