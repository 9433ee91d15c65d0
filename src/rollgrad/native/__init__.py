"""Float32 CPU kernels in C++, compiled on first use. Every caller has a plain torch fallback."""

from rollgrad.native.library import panel_width, serves

__all__ = ["panel_width", "serves"]
