"""What `run` prints of a treatment's effect."""

from collections.abc import Iterator

from fedstudy.results.results_folder import Results
from fedstudy.results.run_record import RunRecord


def effect_lines(results: Results, record: RunRecord) -> Iterator[str]:
    if results.effect.empty:
        return
    # These load matplotlib.
    from fedstudy.report.effect.effect_text import EffectText
    from fedstudy.report.view import views_of

    for view in views_of(results, record):
        if view.variant.effect:
            yield f"{view.name}: " * (len(record.variants) > 1) + EffectText(view).headline()
            yield from (f"- {text}" for text in view.notices("effect caution") + view.notices("effect"))
