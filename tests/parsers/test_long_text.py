import random

from tokenizers import Tokenizer

from guiderail.parsers.checkpoint import tokenizer_files
from tests.support.model_files import family_of, smollm2_files


def test_a_long_text_has_the_ids_of_tokenizing_it_whole():
    pieces = ["tide", "it's", "Brest", " ", " ", "  ", "\n", "12", "潮汐", ".", "'ll"]
    text = "".join(random.Random(0).choices(pieces, k=60_000))
    whole = Tokenizer.from_file(str(smollm2_files() / "tokenizer.json"))
    assert len(text) > 4 * 32_000
    assert family_of(smollm2_files()).vocabulary.encode_text(text) == whole.encode(text).ids


def test_a_text_without_words_is_cut_too_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(tokenizer_files, "_LONGEST_PIECE", 40_000)
    text = "".join(random.Random(0).choices("潮汐12.", k=100_000))
    vocabulary = family_of(smollm2_files()).vocabulary
    monkeypatch.setattr(vocabulary, "_words_stay_apart", True)
    assert [len(piece) for piece in vocabulary._pieces(text)] == [40_000, 40_000, 20_000]
    assert vocabulary.decode(vocabulary.encode_text(text)) == text
