"""The times of a cron expression in a time zone."""

from datetime import UTC, datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from ...eventlog.limits import check_id, invalid

# A tick's run has the agent's name as this label.
CRON_LABEL = "cron"


class Cron(NamedTuple):
    expression: str
    timezone: str

    def around(self, now: float) -> tuple[datetime, datetime]:
        """The latest tick up to that time, and the next."""
        zone = UTC if self.timezone == "UTC" else ZoneInfo(self.timezone)
        latest = next(CronSim(self.expression, datetime.fromtimestamp(now, zone), reverse=True))
        # Going back leaves out a tick at that very second, and one in an hour that is repeated.
        later = CronSim(self.expression, latest)
        while (tick := next(later)).timestamp() <= now:
            latest = tick
        return latest, tick


def check_cron(expression: object, timezone: object, now: float) -> Cron:
    cron = Cron(check_id(expression, "cron"), check_id(timezone, "timezone"))
    try:
        cron.around(now)
    except (CronSimError, StopIteration) as error:
        wanted = f'an expression such as "0 3 * * *" ({str(error) or "it is never due"})'
        raise invalid("cron", expression, wanted) from None
    except (KeyError, ValueError, OSError):
        raise invalid("timezone", timezone, 'a name such as "Europe/Berlin"') from None
    return cron
