"""A backend as another package would write it: the next token follows from the last one's embedding alone."""

import numpy as np

from tokenpace.plugins import Backend, Precision, Preparation, Provider, Runtime

TABLE = "table.npy"


def write_table(report, weights, output, step):
    from safetensors.numpy import load_file

    report("multiplying the embeddings")
    tensors = load_file(weights)
    table = tensors["model.embed_tokens.weight"] @ tensors["lm_head.weight"].T
    np.save(output, np.round(table / step) * step)


class Bigram(Backend):
    def __init__(self, files):
        self._table = np.load(files.folder / TABLE).astype(np.float32)
        self.vocab_size = len(self._table)
        self.runtime = Runtime(backend="bigram", weights=files.precision.name)

    def step(self, feeds):
        (feed,) = feeds
        return self._table[list(feed.ids[-feed.keep :])]

    def release(self, slot):
        pass

    def close(self):
        pass


class BigramProvider(Provider):
    name, label = "bigram", "Bigram"
    precisions = (Precision("t8_0", 8, 1.0, recipe={"step": 0.01}), Precision("t2", 2, 0.25, recipe={"step": 0.5}))
    converts = True

    def why_not(self, source, device, precision):
        return None if source.config["model_type"] == "llama" else "it knows only Llama's tensors"

    def preparation(self, source, precision):
        return Preparation(source.weight_files, [TABLE], recipe=dict(precision.recipe))

    def convert(self, job):
        output = job.workspace / "built"
        output.mkdir()
        job.run(write_table, weights=str(job.weights / "model.safetensors"), output=str(output / TABLE), **job.recipe)
        return output

    def open(self, files):
        return Bigram(files)
