"""Writes docs/flags.md from the declarations of the settings."""

import inspect

from sapwood.protocol.settings import Option, groups

_INTRODUCTION = """\
# Flags

<!-- Generated: python -m sapwood.cli.flags_page > docs/flags.md -->

`sapwood serve MODEL` and `python -m sapwood.launch_server` take these flags, and any unambiguous
prefix of one (`--mem-frac`). Each is also a keyword of `Engine` and `ServerArgs`, spelled with
underscores (`mem_fraction_static=0.8`), where None means the default. A flag that takes no value
is a switch, off by default. `--config FILE` reads flags [from a file](operating.md#a-config-file).
"""
_HEADER = "| Flag | Takes | Default | Meaning |\n|---|---|---|---|\n"


def flags_page() -> str:
    return _INTRODUCTION + "".join(
        f"\n## {inspect.cleandoc(description)}\n\n{_HEADER}{''.join(map(_row, members))}"
        for description, members in groups()
    )


def _row(option: Option) -> str:
    rule = option.rule
    flags = ", ".join(f"`{flag}`" for flag in option.flags)
    values = "" if option.kind is bool else option.values
    is_blank = option.default in (None, ()) or option.kind is bool
    default = rule.unset or ("" if is_blank else f"`{option.default}`")
    meaning = f"Sapwood {rule.help}." if rule.unbuilt else rule.help
    meaning += "".join(f" `{old}` means `{new}`." for old, new in rule.synonyms.items())
    if rule.absent:
        names = ", ".join(f"`{name}`" for name in rule.absent)
        meaning += f" These warn and mean the default: {names}."
    return f"| {flags} | {values} | {default} | {meaning} |\n"


if __name__ == "__main__":
    print(flags_page(), end="")
