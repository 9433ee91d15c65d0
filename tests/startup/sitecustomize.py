"""Runs in the tests' own process, and at the start of every Python that they launch.

Importing torch and transformers makes so many objects that full garbage collections take a quarter of the time.
"""

import gc

gc.set_threshold(*gc.get_threshold()[:2], 300)
