"""A real model and tokenizer of `transformers` that need no download."""

import transformers


def save_classifier(path):
    """Returns its tokenizer, which reads bytes."""
    tokenizer = transformers.ByT5Tokenizer()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=len(tokenizer), num_attention_heads=1, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return tokenizer
