"""Downloads SmolLM2-135M-Instruct and converts it to an 8-bit GGUF file, without PyTorch.

Usage: fetch_model.py DOWNLOAD_DIR OUT.gguf
"""

import hashlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]
WEIGHTS_SHA256 = "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c"

Tensor = NDArray[np.float32]


def main(source: Path, target: Path) -> None:
    for name in FILES:
        hf_hub_download(REPOSITORY, name, local_dir=source)
    weights = (source / "model.safetensors").read_bytes()
    if hashlib.sha256(weights).hexdigest() != WEIGHTS_SHA256:
        sys.exit(f"{REPOSITORY} no longer has the weights that the tests expect.")

    # An interrupted run must not leave a file that passes for the model.
    partial = target.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    config = json.loads((source / "config.json").read_text())
    add_shape(writer, config)
    add_tokenizer(writer, source)
    add_weights(writer, config, weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(target)


def add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    heads = config["num_attention_heads"]
    writer.add_name(REPOSITORY)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


def add_tokenizer(writer: gguf.GGUFWriter, source: Path) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    control, normal = gguf.TokenType.CONTROL, gguf.TokenType.NORMAL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(
        [control if index in special else normal for index in range(len(ids))]
    )
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)


def add_weights(
    writer: gguf.GGUFWriter, config: dict[str, Any], weights: bytes
) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    eight_bit = gguf.GGMLQuantizationType.Q8_0
    for key, tensor in read_tensors(weights):
        name = names.get_name(key, try_suffixes=[".weight"])
        if name is None:
            sys.exit(f"GGUF has no name for the tensor {key}.")
        if "q_proj" in key:
            tensor = pair_rotary_rows(tensor, config["num_attention_heads"])
        elif "k_proj" in key:
            tensor = pair_rotary_rows(tensor, config["num_key_value_heads"])
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor)
        else:
            quantized = gguf.quantize(tensor, eight_bit)
            writer.add_tensor(name, quantized, raw_dtype=eight_bit)


def read_tensors(file: bytes) -> Iterator[tuple[str, Tensor]]:
    """Reads a safetensors file of bfloat16, which is the upper half of a float32."""
    data_start = 8 + int.from_bytes(file[:8], "little")
    header = json.loads(file[8:data_start])
    header.pop("__metadata__", None)
    for key, entry in header.items():
        start, end = (data_start + offset for offset in entry["data_offsets"])
        halves = np.frombuffer(file[start:end], "<u2").astype(np.uint32)
        yield key, (halves << 16).view(np.float32).reshape(entry["shape"])


def pair_rotary_rows(tensor: Tensor, heads: int) -> Tensor:
    """Transformers rotates a head's two halves together; ggml rotates neighbours."""
    halves = tensor.reshape(heads, 2, -1, tensor.shape[1])
    return halves.swapaxes(1, 2).reshape(tensor.shape)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
