"""Float32 CPU kernels in C++, compiled on first use. Everything that calls them has a plain torch twin."""

from rollgrad.native.library import panel_width, serves

__all__ = ["panel_width", "serves"]
