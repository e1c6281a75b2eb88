"""What a column of a result table is, and the columns that several tables have."""

from typing import NamedTuple

# A column whose name ends in this stands for one column for each of the outcome's metrics.
EACH_METRIC = "METRIC"


class Column(NamedTuple):
    name: str
    type: type[str] | type[int] | type[float]
    meaning: str


VARIANT = Column("variant", str, "The variant. A study without variants has one, called `main`.")
METHOD = Column("method", str, "The arm, as `[methods]` names it.")
SITE = Column("site", str, "A site, or `all` for all sites' records together.")
SITE_OR_MEAN = Column("site", str, "A site, `mean` for the overall result, or `all` for all sites' records together.")
METRIC = Column("metric", str, "The metric.")
VALUE = Column("value", float, "The metric's value.")
NOTE = Column("note", str, "Why a value is missing, or what limits it.")
TRIAL = (
    Column("repeat", int, "Which draw of the test rows, counting from 0."),
    Column("fold", int, "Which fold is the validation rows, counting from 0."),
    Column("seed", int, "Which draw of the starting weights, counting from 0."),
)
ESTIMATE = (
    Column("mean", float, "The mean over trials."),
    Column("sd", float, "The standard deviation over trials."),
    Column("low", float, "The lower end of the 95% interval."),
    Column("high", float, "The upper end of the 95% interval."),
)
