"""Writes docs/flags.md from the declarations of the settings."""

import inspect
import math

from sapwood.protocol.settings import Option, groups

_INTRODUCTION = """\
# Flags

<!-- Generated: python -m sapwood.cli.flags_page > docs/flags.md -->

The commands that load a model take these flags. Each is also a key of
[a config file](operating.md#a-config-file) and, with underscores, a keyword of `Engine`. Defaults
are in brackets, and a flag that takes no value is off by default.
"""


def flags_page() -> str:
    return _INTRODUCTION + "".join(
        f"\n## {inspect.cleandoc(description)}\n\n{_section(members)}"
        for description, members in groups()
    )


def _section(members: list[Option]) -> str:
    """A flag that does nothing explains itself when it is given, so its name is enough."""
    if all(option.rule.no_effect or option.rule.unbuilt for option in members):
        return ", ".join(map(_names, members)) + "\n"
    return "".join(map(_entry, members))


def _names(option: Option) -> str:
    return ", ".join(f"`{flag}`" for flag in option.flags)


def _entry(option: Option) -> str:
    rule = option.rule
    text = f"- {_names(option)}{_value(option)}: {rule.help}"
    if math.isfinite(rule.at_most):
        text += f" At most {rule.at_most:,}."
    if default := rule.unset or (f"`{option.default}`" if option.default else ""):
        text += f" [{default}]"
    return text + "\n"


def _value(option: Option) -> str:
    if option.kind is bool:
        return ""
    shape = "|".join([*option.rule.choices, *option.rule.synonyms]) or option.metavar
    return f" `{shape}{'...' * option.is_list}`"


if __name__ == "__main__":
    print(flags_page(), end="")
