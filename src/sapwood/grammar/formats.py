"""The formats of strings for which llguidance's own patterns admit too much."""

from sapwood.grammar.schemas import Schema, subschemas

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"  # 04 to 96
_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])"
    "|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
# No leap second: only a table could say which were real, and few programs read one.
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[Zz]|[+-]{_CLOCK})"
CALENDAR = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}[Tt]{_TIME}"}
_MAX_HOSTNAME_CHARACTERS = 253


def narrow_formats(root: Schema) -> None:
    """In place."""
    for schema in [*subschemas(root)]:
        match schema.get("format"):
            case str(name) if name in CALENDAR:
                del schema["format"]
                _demand(schema, "pattern", f"^{CALENDAR[name]}$")
            case "hostname":
                _demand(schema, "maxLength", _MAX_HOSTNAME_CHARACTERS)


def _demand(schema: Schema, keyword: str, value: object) -> None:
    if keyword not in schema:
        schema[keyword] = value
    elif isinstance(others := schema.setdefault("allOf", []), list):
        others.append({keyword: value})
