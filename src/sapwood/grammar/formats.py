"""The formats of strings for which llguidance has no pattern, or one that is not quite right."""

from sapwood.grammar.schemas import Schema, demand, subschemas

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
_GROUP = "[0-9A-Fa-f]{1,4}"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"


def _ipv6_ending(most: int) -> str:
    """Up to that many groups, of which an IPv4 address may be the last two."""
    endings = [(1, _GROUP), (2, _IPV4)]
    options = [f"(?:{_GROUP}:){{0,{most - size}}}{last}" for size, last in endings if size <= most]
    return f"(?:{'|'.join(options)})?" if options else ""


_IPV6 = "|".join(
    [
        f"(?:{_GROUP}:){{6}}(?:{_GROUP}:{_GROUP}|{_IPV4})",
        f"::{_ipv6_ending(7)}",
        *(f"(?:{_GROUP}:){{{count}}}:{_ipv6_ending(7 - count)}" for count in range(1, 8)),
    ]
)
_IPV4_INTERFACE = f"{_IPV4}/(?:3[0-2]|[12]?[0-9])"
_IPV6_INTERFACE = f"(?:{_IPV6})/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"


def _uuid(version: str, variant: str = "[89ABab]") -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}{{2}}==|{digit}{{3}}=)?"


_PATTERNS = CALENDAR | {"ipv4": _IPV4, "ipv6": _IPV6, "uuid": _uuid(_HEX, _HEX)}
# Pydantic's own. Others mean other things by some of these names, and then give a pattern.
_UNLESS_PATTERNED = {
    **{f"uuid{version}": _uuid(version) for version in "12345678"},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(("ipv4interface", "ipv4network"), _IPV4_INTERFACE),
    **dict.fromkeys(("ipv6interface", "ipv6network"), _IPV6_INTERFACE),
    **dict.fromkeys(("ipvanyinterface", "ipvanynetwork"), f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}"),
}
_LLGUIDANCES = ("duration", "email", "uri")


def narrow_formats(root: Schema) -> None:
    """In place. Any other format only annotates."""
    for schema in [*subschemas(root)]:
        match schema.get("format"):
            case str(name) if name in _PATTERNS:
                del schema["format"]
                demand(schema, "pattern", f"^(?:{_PATTERNS[name]})$")
            case "hostname":
                demand(schema, "maxLength", _MAX_HOSTNAME_CHARACTERS)
            case str(name) if name not in _LLGUIDANCES:
                del schema["format"]
                if name in _UNLESS_PATTERNED:
                    schema.setdefault("pattern", f"^(?:{_UNLESS_PATTERNED[name]})$")
