"""Training diagnostics: rules that spot a problem in a run's metrics, and say what to change.

Training logs them as warnings. The report and a sweep's summary apply the same rules to a stored log, in which any key
may be missing.
"""

from rollgrad.monitoring.diagnostics.kinds import Diagnostic
from rollgrad.monitoring.diagnostics.rules import Diagnostics
from rollgrad.monitoring.diagnostics.stored import Occurrence, comparison_caveats, diagnose, read_changes
from rollgrad.monitoring.diagnostics.trend import WINDOW

__all__ = ["WINDOW", "Diagnostic", "Diagnostics", "Occurrence", "comparison_caveats", "diagnose", "read_changes"]
