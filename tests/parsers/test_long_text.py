import random

from tokenizers import Tokenizer

from tests.support.model_files import family_of, smollm2_files


def test_a_long_text_has_the_ids_of_tokenizing_it_whole():
    pieces = ["tide", "it's", "Brest", " ", " ", "  ", "\n", "12", "潮汐", ".", "'ll"]
    text = "".join(random.Random(0).choices(pieces, k=60_000))
    whole = Tokenizer.from_file(str(smollm2_files() / "tokenizer.json"))
    assert len(text) > 4 * 32_000
    assert family_of(smollm2_files()).vocabulary.encode_text(text) == whole.encode(text).ids
