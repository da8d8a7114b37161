"""A script for Trankit's environment that saves tiny, randomly initialized Finnish models in the working directory."""

if __name__ == "__main__":
    import json
    import shutil
    from pathlib import Path
    from types import SimpleNamespace

    import sentencepiece
    import torch
    import transformers as hf
    from trankit.iterators.lemmatizer_iterators import MultiVocab, Vocab
    from trankit.iterators.mwt_iterators import MWTVocab
    from trankit.models import base_models, classifiers, lemma_model, mwt_model

    torch.manual_seed(0)
    words = ["good", "bad", "day", "very", "ettei"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words * 9), model_prefix="pieces", model_type="word", vocab_size=8, minloglevel=2
    )
    tokenizer = hf.XLMRobertaTokenizer("pieces.model")
    tokenizer.save_pretrained("xlm-roberta-base")
    encoder_sizes = {"num_hidden_layers": 1, "intermediate_size": 8, "max_position_embeddings": 514}
    hf.XLMRobertaModel(hf.XLMRobertaConfig(vocab_size=len(tokenizer), **encoder_sizes)).save_pretrained(
        "xlm-roberta-base"
    )

    model_directory = Path("finnish")
    model_directory.mkdir()
    tags = {"upos": ["NOUN", "VERB"], "xpos": ["N", "V"], "feats": ["Case=Nom|Number=Sing"], "deprel": ["obj"]}
    tags = {key: [*values, "_"] for key, values in tags.items()} | {"lemma": ["0"]}
    vocabs = {key: {tag: index for index, tag in enumerate(values)} for key, values in tags.items()}
    (model_directory / "finnish.vocabs.json").write_text(json.dumps(vocabs))
    config = SimpleNamespace(embedding_name="xlm-roberta-base", embedding_dropout=0, training=True, _cache_dir="cache")
    config.vocabs = {"": vocabs}
    for task, head_class in (("tokenizer", classifiers.TokenizerClassifier), ("tagger", classifiers.PosDepClassifier)):
        encoder, head = base_models.Multilingual_Embedding(config, task).eval(), head_class(config, "")
        if task == "tokenizer":
            # Each piece ends a token (label 1), and "ettei" ends a multiword token (label 3).
            ids = tokenizer("ettei", return_tensors="pt").input_ids
            direction = encoder.xlmr.embeddings.word_embeddings.weight[ids[0, 1]].detach()
            head.tokenizer_ffn.weight.data.zero_()[3] = direction / direction.norm()
            head.tokenizer_ffn.bias.data = torch.tensor([0.0, 8, 0, 0, 0])
        adapters = {name: weight for name, weight in encoder.state_dict().items() if f"adapters.{task}." in name}
        torch.save({"adapters": adapters | head.state_dict()}, model_directory / f"finnish.{task}.mdl")

    letters = "".join(words) + "ä "
    seq2seq_args = {"hidden_dim": 8, "max_dec_len": 4, "shorthand": "fi"}
    vocab = MultiVocab({"char": Vocab(letters, "fi"), "pos": Vocab(tags["upos"], "fi")})
    vocab_sizes = {"vocab_size": vocab["char"].size, "pos_vocab_size": vocab["pos"].size}
    lemmatizer = lemma_model.Trainer(lemma_model.get_args() | seq2seq_args | vocab_sizes, vocab)
    lemmatizer.word_dict = {word: word for word in words} | {"ett": "että", "ei": "ei"}
    lemmatizer.save(model_directory / "finnish_lemmatizer.pt")
    vocab = MWTVocab([[letters, letters]], "fi")
    expander = mwt_model.Trainer(mwt_model.get_args() | seq2seq_args | {"vocab_size": vocab.size}, vocab)
    expander.expansion_dict = {"ettei": "ett ei"}
    expander.save(model_directory / "finnish_mwt_expander.pt")
    shutil.make_archive("model/finnish", "zip", model_directory)
