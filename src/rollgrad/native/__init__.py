"""Float32 CPU kernels in C++, compiled on first use. Every caller has a plain torch fallback."""

from rollgrad.native.library import accepts, panel_width

__all__ = ["accepts", "panel_width"]
