"""Draws JSON schemas whose values are short enough for a random model to finish."""

NAMES = ["a", "name", "樹", 'say "hi"', "properties", "x/y"]


def random_schema(rng, depth=2, *, for_regex=False):
    def child():
        return random_schema(rng, depth - 1, for_regex=for_regex)

    low = rng.randint(-120, 120)
    high = low + rng.choice([0, 1, 9, 1000])
    leaves = [
        {"type": rng.choice(["boolean", "null", ["boolean", "null"]])},
        {"type": "integer", "minimum": low, "maximum": high},
        {"type": "integer", "exclusiveMinimum": low - 1, "exclusiveMaximum": high + 1},
        {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 6)},
        {"type": "string", "pattern": "^(oak|杉)[0-9]{1,2}$"},
        {"enum": rng.sample(["oak", "Åsen", 1.5, None, [1, "a"], {"k": True}, "a\nb"], 3)},
        {"const": "森 (x)"},
    ]
    if not for_regex:
        leaves.append({"type": "integer", "minimum": -99, "maximum": 99, "multipleOf": 7})
    if not depth or rng.random() < 0.15:
        return rng.choice(leaves)
    names = rng.sample(NAMES, rng.randint(1, 3))
    match rng.choice(["object", "object", "array", "tuple", "anyOf", "allOf"]):
        case "array":
            return {"type": "array", "items": child(), "minItems": rng.randint(0, 2), "maxItems": 3}
        case "tuple":
            return {
                "type": "array",
                "prefixItems": [child(), child()],
                "minItems": 2,
                "maxItems": 2,
            }
        case "anyOf":
            return {"anyOf": [child(), child()]}
        case "allOf" if not for_regex:
            parts = [{"properties": {name: child()}, "required": [name]} for name in names]
            return {"type": "object", "allOf": parts}
    required = [name for name in names if rng.random() < 0.6]
    return {"type": "object", "properties": {n: child() for n in names}, "required": required}
