"""Small labelled sets, a tiny sentence encoder and saved tasks, all made on the spot."""

import json
import random

import numpy as np
import tokenizers

from tokenpace.engine.datasets.splits import duplicate_key
from tokenpace.engine.tasks.classifier import Classifier, word_counts
from tokenpace.engine.tasks.method import Example, Method
from tokenpace.engine.tasks.task import Manifest, SavedTask, write_classifiers, write_manifest

TOPICS = {
    "fruit": "apple pear plum cherry mango",
    "tool": "hammer wrench chisel pliers drill",
    "animal": "otter badger heron lizard camel",
}
_FILLERS = "please look at my new old small large red blue green the our that this"


def labelled(count=60, seed=0):
    """Returns rows whose label follows from two of their words."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        label = list(TOPICS)[number % len(TOPICS)]
        words = rng.sample(_FILLERS.split(), 3) + rng.sample(TOPICS[label].split(), 2)
        rows.append({"text": " ".join(rng.sample(words, len(words))), "label": label})
    return rows


def examples(rows):
    return tuple(Example(text=row["text"], answer=row["label"]) for row in rows)


def save_classifier(engine, name="sorter", rows=None, overwrite=False, **fields):
    """Saves a classifier on word features, without tuning."""
    rows, labels, folder = rows or labelled(), tuple(TOPICS), engine.home / "draft"
    targets = np.array([labels.index(row["label"]) for row in rows])
    weights = write_classifiers(folder, {"all": Classifier.fit(word_counts([row["text"] for row in rows]), targets)})
    seen = tuple(duplicate_key(row["text"]) for row in rows)
    manifest = Manifest(method=Method(name="words", labels=labels, weights=weights, seen=seen, **fields))
    write_manifest(folder, manifest)
    return engine.tasks.save(name, manifest, SavedTask("draft", folder), overwrite)


def save_method(engine, name, /, **fields):
    return engine.tasks.save(name, Manifest(method=Method(**fields)), None)


def save_encoder(folder, pooling="mean_tokens", prompts=None, layers=("Transformer", "Pooling", "Normalize")):
    """Saves a random BERT in the layout of sentence-transformers. It reads 16 tokens."""
    import torch
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "query", ":", *" ".join([_FILLERS, *TOPICS.values()]).split()]
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({w: i for i, w in enumerate(words)}, unk_token="[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    named = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    files = {
        "modules.json": [{"type": f"sentence_transformers.models.{layer}"} for layer in layers],
        "1_Pooling/config.json": {"word_embedding_dimension": 64, f"pooling_mode_{pooling}": True},
        "sentence_bert_config.json": {"max_seq_length": 16},
        "config_sentence_transformers.json": {"prompts": prompts or {}},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder
