"""Random schemas, and values that nearly fit them. Few names and numbers make the two meet."""

KEYS = ("a", "b", "ab", "x1")
NUMBERS = (-3, 0, 1, 2, 7, 100, 0.5, -2.25, 2e-05, 1e16)
TEXTS = ("", "a", "b", "ab", "ba", "a b", "x1", "a/b", "\né", '"\\', "<b>_|", "2024-02-29")
TEXTS += ("a" * 17, "ab" * 10, "a<b " * 5)
PATTERNS = ("^a", "b$", "^[ab]+$", "^[^/]+$", r"\d", "^(?!ab)", "^(?=.*b).{2,}$", r"^\w{1,17}$")
PATTERNS += (r"\ba\b", "(?i)^A", r"^((?!b).)*$")
SCALARS = (None, True, False, *NUMBERS[:7], *TEXTS[1:7])


class Schemas:
    """With `conditions`, they use keywords that a grammar may leave to validation.

    An object says whether it takes other keys, since a grammar closes a plain list.
    """

    def __init__(self, rng, *, conditions):
        self.rng, self.conditions = rng, conditions

    def root(self):
        tree = {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/d"}, self.scalar()]}}
        return self.object(2) | {"$defs": {"d": tree}}

    def some(self, share=0.3, **keywords):
        return {name: make() for name, make in keywords.items() if self.rng.random() < share}

    def one_of(self, *options):
        return lambda: self.rng.choice(options)

    def keys(self):
        return self.rng.sample(KEYS, self.rng.randint(1, 2))

    def any(self, depth):
        makers = [self.scalar] * 3 + [lambda: {"$ref": "#/$defs/d"}, lambda: {"const": [{"a": 1}]}]
        if depth > 0:
            makers += [lambda: self.object(depth - 1), lambda: self.array(depth - 1)] * 2
            makers += [lambda: self.combined(depth - 1)] * 2
        return self.rng.choice(makers)()

    def combined(self, depth):
        keyword = self.rng.choice(["anyOf", "allOf", *["oneOf", "not"] * self.conditions])
        if keyword == "not":
            return self.scalar() | {"not": self.any(depth)}
        return {keyword: [self.any(depth) for _ in range(2)]}

    def scalar(self):
        kind = self.rng.choice(["string", "string", "number", "integer", "enum", "boolean"])
        if kind == "enum":
            return {"enum": self.rng.sample(SCALARS, 3)} | self.some(maxLength=lambda: 1)
        bounds = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
        limits = self.some(0.25, **dict.fromkeys(bounds, self.one_of(*NUMBERS[:9])))
        if self.conditions:
            limits |= self.some(0.1, multipleOf=lambda: 2)
        if kind == "string":
            lengths = self.one_of(0, 1, 2, 3, 17, 19)
            limits = self.some(pattern=self.one_of(*PATTERNS), minLength=lengths, maxLength=lengths)
        return {"type": self.rng.choice([kind, kind, [kind, "null"]])} | limits

    def array(self, depth):
        counts = self.one_of(0, 1, 2)
        schema = {"type": "array", "items": self.any(depth)}
        schema |= self.some(prefixItems=lambda: [self.any(depth)], minItems=counts, maxItems=counts)
        if self.conditions:
            schema |= self.some(0.1, uniqueItems=lambda: True, contains=self.scalar)
        return schema

    def object(self, depth):
        names = self.one_of({"enum": ["a", "x1"]}, {"pattern": "^a"}, {"maxLength": 1})
        schema = {
            "type": "object",
            "properties": {key: self.any(depth) for key in self.keys()},
            "additionalProperties": self.rng.choice([False, True, self.scalar()]),
        }
        if schema["additionalProperties"] is False or self.rng.random() < 0.5:
            schema |= self.some(required=lambda: list(schema["properties"])[:1])
        else:
            schema |= self.some(required=self.keys)
        schema |= self.some(
            0.15,
            patternProperties=lambda: {self.rng.choice(PATTERNS[:7]): self.scalar()},
            propertyNames=names,
            minProperties=self.one_of(1, 2),
            maxProperties=self.one_of(1, 2),
        )
        return schema | (self.conditional() if self.conditions else {})

    def conditional(self):
        def branch():
            properties = {key: self.scalar() for key in self.keys()[:1]}
            return self.some(0.6, properties=lambda: properties, required=self.keys)

        schema = self.some(
            0.12,
            dependentRequired=lambda: {self.keys()[0]: self.keys()},
            dependentSchemas=lambda: {self.keys()[0]: branch()},
            oneOf=lambda: [branch(), branch()],
            **{"not": lambda: {"required": self.keys()}},
        )
        if self.rng.random() < 0.25:
            schema |= {"if": branch()} | self.some(0.7, **{"then": branch, "else": branch})
        return schema


def value_near(rng, schema, depth=3):
    if not isinstance(schema, dict) or rng.random() < 0.05 or not depth:
        return rng.choice([*SCALARS, [], {}])
    for keyword in ("anyOf", "allOf", "oneOf"):
        if keyword in schema and "type" not in schema:
            return value_near(rng, rng.choice(schema[keyword]), depth)
    if "const" in schema or "enum" in schema:
        return rng.choice(schema.get("enum") or [schema["const"]])
    kind = schema.get("type", "array")
    match rng.choice(kind) if isinstance(kind, list) else kind:
        case "object":
            listed, other = schema["properties"], schema["additionalProperties"]
            keys = [key for key in KEYS if rng.random() < (0.7 if key in listed else 0.2)]
            return {key: value_near(rng, listed.get(key, other), depth - 1) for key in keys}
        case "array":
            items = [*schema.get("prefixItems", []), *[schema.get("items")] * 3]
            return [value_near(rng, item, depth - 1) for item in items[: rng.randint(0, 3)]]
        case "string":
            return rng.choice(TEXTS)
        case "integer":
            return rng.choice(NUMBERS[:7])
        case "number":
            return rng.choice(NUMBERS)
    return rng.choice([True, False, None])
