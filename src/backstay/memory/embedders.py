"""Turns text into vectors, with a local ONNX model or a provider's endpoint, and finds the nearest. Imported late."""

import asyncio
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from backstay.core.errors import DefinitionError, ModelError
from backstay.core.forks import ProcessLock
from backstay.core.model import Model
from backstay.loop.invocation import describe
from backstay.models import Endpoints
from backstay.models.embeddings import RemoteEmbedder

try:
    import numpy as np
except ImportError:
    raise DefinitionError("Search(embeddings=...) needs more packages: pip install 'backstay[embeddings]'.") from None

_MAX_TOKENS = 256
NEAREST = 1000


class LocalEmbedder:
    """A sentence-transformers model with mean pooling. It is loaded on first use, and runs on one thread."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.name = os.fspath(location)
        self._loaded: tuple[Any, Any] | None = None
        self._loading = ProcessLock()

    async def embed(self, texts: Sequence[str]) -> list[Any]:
        return await asyncio.to_thread(lambda: [self._embed(text) for text in texts])

    def _embed(self, text: str) -> Any:
        """Return the vector of one text. Texts are not batched: on a CPU, padding costs more than a batch saves."""
        with self._loading:
            if self._loaded is None:
                self._loaded = self._load()
            session, tokenizer = self._loaded
        found = tokenizer.encode(text)
        inputs = {"input_ids": found.ids, "attention_mask": found.attention_mask, "token_type_ids": found.type_ids}
        output = session.run(
            None, {each.name: np.array([inputs[each.name]], np.int64) for each in session.get_inputs()}
        )
        return output[0][0].mean(0) if output[0].ndim == 3 else output[0][0]

    def _load(self) -> tuple[Any, Any]:
        try:
            import huggingface_hub
            import onnxruntime  # type: ignore[import-untyped]
            import tokenizers
        except ImportError:
            # onnxruntime is named too, because the newest Python may have no build of it.
            command = "pip install 'backstay[embeddings]' onnxruntime"
            raise DefinitionError(f"A local model needs more packages: {command}.") from None

        def file(name: str) -> str:
            if (folder := Path(self.name).expanduser()).is_dir():
                return str(folder / (name if (folder / name).exists() else Path(name).name))
            cached = huggingface_hub.try_to_load_from_cache(self.name, name)
            return cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(self.name, name)

        try:
            tokenizer = tokenizers.Tokenizer.from_file(file("tokenizer.json"))
            tokenizer.padding = None
            tokenizer.truncation = tokenizers.Truncation(_MAX_TOKENS)
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            session = onnxruntime.InferenceSession(file("onnx/model.onnx"), options, ["CPUExecutionProvider"])
        except Exception as error:
            raise ModelError(
                f"The embedding model {self.name!r} cannot be loaded ({describe(error):.300}). Name a Hugging Face "
                "repository, or a folder, that has tokenizer.json and onnx/model.onnx."
            ) from None
        return session, tokenizer.compile()


Embedder = LocalEmbedder | RemoteEmbedder


def embedder_for(given: str | os.PathLike[str] | Model, endpoints: Endpoints) -> Embedder:
    """Return a provider's embedder for a `Model` or a name such as "openai:...", and otherwise a local one."""
    model = Model(given) if isinstance(given, str) and re.match(r"[\w-]{2,}:", given) else given
    return RemoteEmbedder(model, endpoints) if isinstance(model, Model) else LocalEmbedder(model)


async def packed(embedder: Embedder, texts: Sequence[str]) -> list[bytes]:
    """Return the texts' vectors as they are stored: of unit length, in 16-bit floats."""
    vectors = np.array(await embedder.embed(texts), np.float64)
    units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return [row.tobytes() for row in units.astype("<f2")]


def nearest(query: bytes, vectors: Mapping[int, bytes]) -> dict[int, float]:
    """Return the keys of the vectors that are closest to the query, best first, with their `scaled` scores."""
    keys = list(vectors)
    if not keys or any(len(vector) != len(query) for vector in vectors.values()):
        return scaled([(key, None) for key in keys])
    matrix = np.frombuffer(b"".join(vectors.values()), "<f2").reshape(len(keys), -1)
    cosines = np.einsum("ij,j->i", matrix, np.frombuffer(query, "<f2"), dtype=np.float32)
    above = cosines - cosines.mean()
    return scaled([(keys[at], float(above[at])) for at in np.argsort(-above)[:NEAREST]])


def scaled(closest: Sequence[tuple[int, float | None]]) -> dict[int, float]:
    """Return scores from 0 to 1 for the items that are closer than average, with 1 for the best.

    `closest` says by how much each is closer. None stands for a vector of another size, which is an error.
    """
    margins = {key: above + 1e-6 for key, above in closest if above is not None}
    if len(margins) < len(closest):
        raise ModelError("The embedding model now gives vectors of another size. Give it a new name, or new options.")
    best = max(margins.values(), default=0)
    return {key: margin / best for key, margin in margins.items() if margin > 0}
