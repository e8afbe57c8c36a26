import sentencepiece

from leadout.text.tokenizer import Tokenizer


def test_a_model_with_only_a_sentencepiece_file(tmp_path):
    words = ["the quick brown fox jumps over the lazy dog"] * 20
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words), model_prefix=tmp_path / "tokenizer", vocab_size=40, model_type="bpe"
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert Tokenizer(tmp_path).vocabulary.items() >= {theirs.id_to_piece(at): at for at in range(40)}.items()
