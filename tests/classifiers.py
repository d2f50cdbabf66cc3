"""A tiny BERT model for the graders that run one."""

import torch
import transformers as hf

from tests.tiny_models import WORDS, build_tiny_tokenizer


def save_classifier(directory, labels, model_class=hf.BertForSequenceClassification):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = hf.BertConfig(
        vocab_size=len(WORDS), id2label=dict(enumerate(labels)), initializer_range=1.0, **shape
    )
    model_class(config).save_pretrained(directory)
    build_tiny_tokenizer().save_pretrained(directory)
    return str(directory)
