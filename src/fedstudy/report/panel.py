"""Axes that draw exactly as matplotlib's own do, in half the time.

Matplotlib makes six objects for each tick, and measures every label three times to place an axis's title. The report's
panels have ticks that all look alike, and titles that are placed by hand.
"""

from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis, YAxis
from matplotlib.backend_bases import RendererBase


class _OneTick(Axis):
    """Draws its first tick at each place in turn. Once any other tick or a title is asked for, it draws as usual."""

    def draw(self, renderer: RendererBase) -> None:
        places, formatter = self.get_majorticklocs(), self.get_major_formatter()
        labels = formatter.format_ticks(list(places))
        has_more = self.label.get_text() or formatter.get_offset() or len(self.get_minorticklocs())
        if has_more or len(self.majorTicks) > 1 or not self.get_visible():
            super().draw(renderer)
            return
        (tick,), scaled = self.majorTicks, self.get_transform().transform
        low, high = sorted(scaled(self.get_view_interval()))
        slack = (high - low) * 1e-10
        renderer.open_group(Axis.__module__, gid=self.get_gid())
        for place, at, label in zip(places, scaled(places), labels, strict=True):
            if low - slack <= at <= high + slack:
                tick.update_position(place)
                tick.label1.set_text(label)
                tick.label2.set_text(label)
                tick.draw(renderer)
        renderer.close_group(Axis.__module__)
        self.stale = False


class _Across(_OneTick, XAxis):
    pass


class _Up(_OneTick, YAxis):
    pass


class Panel(Axes):
    def _init_axis(self) -> None:
        """This is where matplotlib's own kinds of axes choose their kinds of axis."""
        self.xaxis, self.yaxis = _Across(self, clear=False), _Up(self, clear=False)
        for side, axis in {"bottom": self.xaxis, "top": self.xaxis, "left": self.yaxis, "right": self.yaxis}.items():
            self.spines[side].register_axis(axis)
