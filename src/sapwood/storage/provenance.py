"""What answers were made with, so that work which resumes does not mix two kinds of them."""

# By flag, or by the kind of a model's files. What is at its default is left out, so a setting that
# a later release adds changes nothing.
Provenance = dict[str, str]


def changes(then: Provenance, now: Provenance) -> str:
    """In words. Empty if there are none."""
    return "; ".join(
        f"{name}: {then.get(name, 'unset')} then, {now.get(name, 'unset')} now"
        for name in then | now
        if then.get(name) != now.get(name)
    )
