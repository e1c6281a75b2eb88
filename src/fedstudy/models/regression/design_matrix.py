"""The step from a pipeline's inputs to a regression's columns, and from its parameters back to named terms."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask, State, by_blocks
from fedstudy.federation.state import TypedState
from fedstudy.models.regression.terms.spline_basis import pieces
from fedstudy.preprocess.fitted import Scaling
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import listing


class Factor(NamedTuple):
    """A column of the study as it enters a term. A product has two."""

    column: str
    nonlinear: bool = False  # it is one of a spline's pieces


class Term(NamedTuple):
    """One effect in the study's own units."""

    name: str
    column: str  # terms of one column of the study belong together; an intercept has none, and a product its first
    contrast: Floats  # [design column]: the weighted sum of the parameters that gives this effect
    parts: tuple[Factor, ...] = ()
    left_out: str = ""  # why a piece or product has no estimate
    note: str = ""


_NO_TERMS: State = {
    "splined": np.zeros(0, dtype=np.int64),
    "knots": np.zeros((0, 0)),
    "products": np.zeros((0, 2), dtype=np.int64),
    "kept_products": np.zeros(0, dtype=bool),
}


@dataclass(frozen=True)
class Design(TypedState):
    """A design matrix's columns: no intercept, one, or one for each site, and then the slopes.

    The slopes are the inputs, the splines' pieces and the products, in that order. A category's first level is its
    reference, and has no column. The arrays travel and are saved with the model. They have the same shapes in every
    trial, so a piece or product that a trial leaves out is a column of zeros, and a spline's last knot may repeat.
    """

    used: Mask  # [input]: whether it has a column
    site_shares: Floats  # [intercept]: its weight in the intercepts' mean
    _: KW_ONLY
    splined: Ints = field(default_factory=_NO_TERMS["splined"].copy)  # [piece]: its input
    knots: Floats = field(default_factory=_NO_TERMS["knots"].copy)  # [spline, knot], scaled as the input is
    products: Ints = field(default_factory=_NO_TERMS["products"].copy)  # [product, 2]: the slopes that are multiplied
    kept_products: Mask = field(default_factory=_NO_TERMS["kept_products"].copy)

    ARRAYS: ClassVar = ("used", "site_shares", *_NO_TERMS)

    def __post_init__(self) -> None:
        for name, none in _NO_TERMS.items():
            if not getattr(self, name).size:
                object.__setattr__(self, name, none.reshape(self.used.shape[:-1] + none.shape))

    @classmethod
    def of(cls, state: State) -> Self:
        """Reads a design. One that was saved without the arrays of splines and products has none."""
        return super().of(_NO_TERMS | state)

    @staticmethod
    def for_inputs(pipeline: Pipeline, intercepts: int = 1) -> "Design":
        """Returns the design that has only the inputs."""
        references = pipeline.one_hot & (np.diff(pipeline.owners, prepend=-1) > 0)
        return Design(~references, np.full(intercepts, 1 / max(intercepts, 1)))

    @property
    def intercepts(self) -> int:
        return int(self.site_shares.shape[-1])

    @property
    def sources(self) -> Ints:
        """The input behind each slope that is not a product."""
        return np.concatenate([np.flatnonzero(self.used), self.splined])

    @property
    def is_slope(self) -> Mask:
        """Marks the columns that are not intercepts."""
        return np.asarray(np.arange(self.intercepts + len(self.sources) + len(self.products)) >= self.intercepts)

    @property
    def splines(self) -> Iterator[tuple[int, int, Floats]]:
        """Each spline's input, the number of its pieces, and its distinct knots."""
        for (source, count), knots in zip(Counter(self.splined.tolist()).items(), self.knots, strict=True):
            yield source, count, np.unique(knots)

    def slope_columns(self, features: NDArray[Any]) -> NDArray[Any]:
        """Turns inputs [..., input] into the columns that follow the intercepts. A batch takes [trial, ..., input]."""
        if not (self.splined.size or self.products.size):
            return features.compress(np.atleast_2d(self.used)[0], axis=-1)
        if self.used.ndim > 1:
            each = np.broadcast_to(features, (len(self.used), *features.shape[1:]))
            return np.stack([trial.slope_columns(own) for trial, own in zip(self.trials(), each, strict=True)])
        features = features.astype(np.float64, copy=False)
        bends = (pieces(features[..., source], knots, count) for source, count, knots in self.splines)
        single = np.concatenate([features[..., self.used], *bends], axis=-1)
        first, second = self.products.T
        return np.concatenate([single, single[..., first] * single[..., second] * self.kept_products], axis=-1)

    def matrix(self, features: Floats, sites: Ints) -> Floats:
        """Returns [row, column], from inputs [row, input] and each row's place among the training sites."""
        intercepts, places = np.eye(max(self.intercepts, 1), self.intercepts), sites * (self.intercepts > 1)

        def joined(rows: slice) -> Floats:
            return np.hstack([intercepts[places[rows]], self.slope_columns(features[rows])])

        return by_blocks(joined, len(sites))

    def inputs_behind(self, columns: Mask) -> Mask:
        """Marks the inputs that the marked columns are made from."""
        single, multiplied = np.split(columns[self.intercepts :], [len(self.sources)])
        inputs = np.zeros_like(self.used)
        inputs[self.sources[single]] = inputs[self.sources[self.products[multiplied]]] = True
        return inputs

    def terms(self, pipeline: Pipeline, preprocessing: State, sites: Mapping[int, str]) -> list[Term]:
        """Returns any mean intercept, the difference from it of each of these sites by place, and the slopes.

        Their contrasts undo the preprocessing's centring and scaling. A spline's pieces follow its straight term.
        """
        scaling, shares = Scaling.of(preprocessing), self.site_shares
        constant, *contrasts = self.in_own_units(pipeline, scaling, np.eye(len(self.sources) + len(self.products)))
        terms = [Term("intercept", "", np.concatenate([shares, constant]))] if self.intercepts else []
        for place, site in sites.items():
            own = (np.arange(len(shares)) == place) - shares
            terms.append(Term(f"site={site}", "", np.concatenate([own, 0 * constant])))
        each = zip(self.named_slopes(pipeline, scaling), contrasts, strict=True)
        slopes = [term._replace(contrast=np.concatenate([0 * shares, contrast])) for term, contrast in each]
        return [*terms, *(slopes[at] for at in self.reported(pipeline))]

    def reported(self, pipeline: Pipeline) -> list[int]:
        """Returns the slopes that are reported, in their order. An image's features have no terms."""
        order = np.argsort(self.sources, kind="stable")
        order = order[pipeline.owners[self.sources[order]] < len(pipeline.schema.predictors)]
        return [*order.tolist(), *range(len(self.sources), len(self.sources) + len(self.products))]

    def in_own_units(self, pipeline: Pipeline, scaling: Scaling, slopes: Floats) -> Floats:
        """Turns sets of slopes [slope, set] into [the constant and then each slope's unscaled term, set]."""
        factor = scaling.factor[self.sources]
        # The intercept is that of the average image.
        centre = scaling.centre * (pipeline.owners < len(pipeline.schema.predictors))
        centre = np.concatenate([centre[self.used], np.zeros(len(self.splined))])
        first, second = self.products.T
        both = factor[first] * factor[second] * self.kept_products
        own = np.concatenate([factor, both])
        constant = np.concatenate([-centre * factor, both * centre[first] * centre[second]])
        amounts = np.where(own > 0, own, 1)[:, None] * slopes
        for one, other in ((first, second), (second, first)):
            np.subtract.at(amounts, one, (both * centre[other])[:, None] * slopes[len(factor) :])
        return np.vstack([constant @ slopes, amounts])

    def named_slopes(self, pipeline: Pipeline, scaling: Scaling) -> list[Term]:
        """Returns the slopes in the columns' order, without their contrasts. The names are those that rms gives."""
        names, empty = pipeline.names(), np.zeros(0)
        columns = np.array(pipeline.sources)[pipeline.owners].tolist()
        slopes = [Term(names[at], columns[at], empty, (Factor(columns[at]),)) for at in np.flatnonzero(self.used)]
        for at, count, knots in self.splines:
            own = knots / (scaling.factor[at] or 1) + scaling.centre[at]
            spelt = [f"{np.round(knot, 10) + 0.0:.7g}" for knot in own]
            for piece in range(1, count + 1):
                term = Term(names[at] + "'" * piece, columns[at], empty, (Factor(columns[at], nonlinear=True),))
                if piece > len(knots) - 2:
                    slopes.append(term._replace(left_out="left out: too few patients or values for so many knots"))
                else:
                    slopes.append(term._replace(note=f"a spline with knots at {listing(spelt, most=len(spelt))}"))
        for (first, second), kept in zip(self.products, self.kept_products, strict=True):
            one, other = slopes[first], slopes[second]
            thin = "" if kept else "left out: too few training patients tell this product from the other terms"
            left_out = one.left_out or other.left_out or thin
            slopes.append(Term(f"{one.name} * {other.name}", one.column, empty, one.parts + other.parts, left_out))
        return slopes
