"""Extracts a record from prose. The schema makes the output valid JSON, whatever the model."""

import json

import sapwood as sgl

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"type": "string", "maxLength": 24},
    },
    "required": ["name", "age", "city"],
}


@sgl.function
def extract(s, text):
    s += sgl.user(text + "\nGive this person's name, age and city as JSON.")
    s += sgl.assistant(sgl.gen("person", json_schema=PERSON))
    return json.loads(s["person"])


def main():
    state = extract.run(text="Maria is 34 years old and lives in Lisbon.", temperature=0)
    print(state.ret_value)
    return state


if __name__ == "__main__":
    sgl.set_default_backend(sgl.Engine("HuggingFaceTB/SmolLM2-135M-Instruct"))
    main()
