"""The sections that show single images with what a model made of them."""

from fedstudy.report.section import Section


class _Examples(Section):
    """Its id is the topic of its pictures in the galleries."""

    @property
    def applies(self) -> bool:
        return self.id in self.view.album.topics


class HeatMaps(_Examples):
    id, heading = "explanations", "Explanations"


class HitsAndMisses(_Examples):
    id, heading = "hits", "Hits and misses"
