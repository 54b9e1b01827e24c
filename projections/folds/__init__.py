"""The four views. Each fold takes frames through `apply`, and gives plain data from `snapshot`."""

from .readiness import ReadinessFold
from .records import RecordFold
from .routes import RouteFold
from .schedule import ScheduleFold

__all__ = ["ReadinessFold", "RecordFold", "RouteFold", "ScheduleFold"]
