"""Gives each site an arm's frozen network, and has it embed its images a part at a time."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Array, Objects
from fedstudy.data.imaging.bags import unpacked
from fedstudy.data.imaging.cache import usual_folder
from fedstudy.data.records import Part
from fedstudy.federation.failure import RefusedError
from fedstudy.federation.site import Site
from fedstudy.federation.task import Federation, Task
from fedstudy.federation.wire import Message
from fedstudy.models.frozen.embeddings import are_embedded, embeddings_of
from fedstudy.models.frozen.packed_network import from_bytes, keep, kept_at, read_kept
from fedstudy.preprocess.images.network_pin import NetworkPin
from fedstudy.preprocess.pipeline import Preprocessed
from fedstudy.preprocess.preprocess_settings import Preprocess

PARTS = 20  # of a site's images. Every site has as many, so that its progress does not count its images
_PIECE, _MOST_PIECES = 2**26, 128  # a network is sent in pieces of so many bytes


class Readiness(Message):
    has_network: bool = True
    is_done: bool = False


class _Piece(Message):
    content: Array


class _OfEmbedding(Task[Readiness]):
    release: ClassVar = "summary"
    leaves: ClassVar = "word of whether it has the frozen network and has embedded its images, whose features stay here"

    arm: str

    def settings(self, site: Site) -> Preprocess:
        return site.arm(self.arm, Preprocessed).preprocess

    def pin(self, site: Site) -> NetworkPin:
        pin = self.settings(site).network
        assert pin, "`within` refuses any other arm"
        return pin

    def within(self, site: Site) -> bool:
        return self.settings(site).network is not None and len(site.cohort.records) > 0


def _images(site: Site) -> Objects:
    assert site.cohort.records.images is not None
    return unpacked(site.cohort.records.images)[0]


def _trainable(site: Site) -> Objects:
    """Returns the images that some trial may train on."""
    records = site.cohort.records
    assert records.images is not None
    trains = np.full(len(records), True) if records.parts is None else records.parts != Part.TEST
    return unpacked(records.images[trains & (site.place is not None)])[0]


def _cache(site: Site) -> Path:
    return Path(_images(site)[0].among.cache)


class EmbedImages(_OfEmbedding):
    """Embeds one part of the site's images. With no part, it only asks how things stand."""

    part: int | None = None

    def within(self, site: Site) -> bool:
        return super().within(site) and (self.part is None or 0 <= self.part < PARTS)

    def run(self, site: Site) -> Readiness:
        settings = self.settings(site)
        wanted = {None: _images(site)} | dict.fromkeys(settings.each_copy, _trainable(site))
        if self.part is None:
            has_network = not site.is_real or bool(read_kept(_cache(site), self.pin(site).sha256))
            done = (are_embedded(images, settings, copy) for copy, images in wanted.items())
            return Readiness(has_network=has_network, is_done=has_network and all(done))
        for copy, images in wanted.items():
            embeddings_of(np.array_split(images, PARTS)[self.part], settings, copy=copy)
        return Readiness()


class KeepNetwork(_OfEmbedding):
    """Brings one piece of the network. With the last, the site keeps it if it has the digest that was approved."""

    piece: int
    pieces: int
    content: Array

    def within(self, site: Site) -> bool:
        return super().within(site) and 0 <= self.piece < self.pieces <= _MOST_PIECES and self.content.nbytes <= _PIECE

    def run(self, site: Site) -> Readiness:
        digest = self.pin(site).sha256
        names = [f"piece {at} of network {digest}" for at in range(self.pieces)]
        site.store.discard(names[self.piece])
        if self.piece < self.pieces - 1:
            site.store.add(names[self.piece], _Piece(content=self.content))
            return Readiness(has_network=False)
        # A lost reply brings the last piece again.
        if not read_kept(_cache(site), digest):
            pieces = [*(site.store.read(name, _Piece).content for name in names[:-1]), self.content]
            if (packed := from_bytes(b"".join(piece.tobytes() for piece in pieces), digest)) is None:
                raise RefusedError("outside-study", "The hub sent another network than the approved study pins.")
            keep(_cache(site), packed)
        for name in names:
            site.store.discard(name)
        return Readiness()


def embed_at_sites(federation: Federation, sites: Iterable[str], arm: str, settings: Preprocess) -> Iterator[float]:
    """Ends once every site has its images' features. On the way, it yields what share of that is done."""
    assert settings.network
    replies = federation.ask(dict.fromkeys(sites, EmbedImages(arm=arm)))
    if lacking := [site for site, reply in replies.items() if not reply.has_network]:
        content = np.fromfile(kept_at(usual_folder(), settings.network.sha256), np.uint8)
        for at, piece in enumerate(pieces := np.array_split(content, math.ceil(len(content) / _PIECE))):
            yield 0
            federation.ask(dict.fromkeys(lacking, KeepNetwork(arm=arm, piece=at, pieces=len(pieces), content=piece)))
    if waiting := [site for site, reply in replies.items() if not reply.is_done]:
        for part in range(PARTS):
            yield part / PARTS
            federation.ask(dict.fromkeys(waiting, EmbedImages(arm=arm, part=part)))
