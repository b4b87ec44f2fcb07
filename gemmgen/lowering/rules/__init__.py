"""What a schedule must meet. One list serves error messages, completion and the tuner.

A rule yields (field, message). Each group may take the groups before it for granted.
"""

from gemmgen.language.messages import Objection
from gemmgen.language.schedule import Schedule
from gemmgen.lowering.design import Design
from gemmgen.lowering.families import family_of
from gemmgen.lowering.rules.features import SCHEDULE_RULES
from gemmgen.lowering.rules.fields import check_fields
from gemmgen.lowering.rules.room import STRUCTURE_RULES

__all__ = ["Objection", "check_design", "check_fields", "check_schedule", "family_of"]


def check_schedule(schedule: Schedule) -> list[Objection]:
    return [objection for rule in SCHEDULE_RULES for objection in rule(schedule)]


def check_design(design: Design) -> list[Objection]:
    return check_fields(design) or [objection for rule in STRUCTURE_RULES for objection in rule(design)]
