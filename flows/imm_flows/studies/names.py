"""How a row is named, everywhere."""


def row_name(learner: str, merge: str, tuned: bool, variant: str = "") -> str:
    name = learner if merge in ("none", learner) else f"{learner} → {merge}"
    notes = ", ".join(filter(None, [variant, "tuned" if tuned else ""]))
    return f"{name} ({notes})" if notes else name
