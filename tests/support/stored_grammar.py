"""As a program: stores a grammar in a Redis unless it is there, and loads it as an engine does."""

import json
import sys

from guiderail.grammar_cache.compiling import compile_constraint
from guiderail.grammar_cache.loader import GrammarLoader
from guiderail.grammar_cache.records import CompiledForm, Entry, pack
from guiderail.grammar_cache.slim import slim
from guiderail.grammar_cache.store import RedisStore
from tests.support.cache_cases import LIMITS, made_up_table, masks_along_a_walk, regex

if __name__ == "__main__":
    table, constraint, store = (
        made_up_table(words=500),
        regex("[a-f]+ [0-9]"),
        RedisStore(sys.argv[1]),
    )
    key = constraint.key(table.digest)
    found = store.compiled_form(key) is not None
    if not found:
        form = slim(compile_constraint(table.tokenizer_info(), constraint).serialize_json())
        entry = Entry(key, constraint, LIMITS, has_compiled_form=True)
        store.put(entry, pack(CompiledForm(key, form)), 600)
    engine = GrammarLoader(table, sys.argv[1])
    masks = masks_along_a_walk(engine.get(constraint), 0, 20)
    engine.close()
    print(json.dumps({"found": found, "masks": repr(masks), "counts": store.counts()["regex"]}))
