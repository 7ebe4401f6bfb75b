"""Download SmolLM2-135M-Instruct and write it as an 8-bit GGUF file: `python to_gguf.py OUT.gguf`.

llama.cpp's own converter needs PyTorch. This one knows a single model and needs only `requirements.txt`.
`.ci/llama` runs it.
"""

import json
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_shape(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def add_tokenizer(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(vocabulary))]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)


def tensors(path):
    """The named tensors of a bfloat16 safetensors file, as float32. numpy has no bfloat16, so widen the bits."""
    raw = path.read_bytes()
    body = 8 + int.from_bytes(raw[:8], "little")
    for name, entry in json.loads(raw[8:body]).items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            halves = np.frombuffer(raw, "<u2", (end - start) // 2, body + start)
            yield name, (halves.astype("<u4") << 16).view("<f4").reshape(entry["shape"])


def add_weights(writer, config, folder):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in tensors(folder / "model.safetensors"):
        # Rotary embeddings pair the two halves of a head in the original, and neighbouring rows in llama.cpp.
        if heads := rotated.get(name.split(".")[-2]):
            tensor = tensor.reshape(heads, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        kind = gguf.GGMLQuantizationType.Q8_0 if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), gguf.quantize(tensor, kind), raw_dtype=kind)


def main(out):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        snapshot_download(MODEL, local_dir=folder, allow_patterns=["*.json", "*.safetensors", "*.txt"])
        config = json.loads((folder / "config.json").read_bytes())
        writer = gguf.GGUFWriter(out, "llama")
        add_shape(writer, config)
        add_tokenizer(writer, folder)
        add_weights(writer, config, folder)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(sys.argv[1])
