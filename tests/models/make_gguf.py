"""Download SmolLM2-135M-Instruct (Hugging Face, Apache-2.0) and convert it for llama.cpp.

Usage: make_gguf.py OUT.gguf. Needs huggingface_hub, safetensors, gguf and numpy, but not torch.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy
import safetensors
from huggingface_hub import snapshot_download

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_hyperparameters(writer, config):
    for add, name in [
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
    ]:
        add(config[name])


def add_vocabulary(writer, directory):
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    by_id = {id: text for text, id in tokenizer["model"]["vocab"].items()}
    types = [gguf.TokenType.NORMAL] * len(by_id)
    for added in tokenizer["added_tokens"]:
        types[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[id] for id in range(len(by_id))])
    writer.add_token_types(types)
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(directory, load_merges=True).add_to_gguf(writer)


def add_weights(writer, directory, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    # The checkpoint keeps the halves of each rotary pair apart; llama.cpp wants them side by side.
    paired = numpy.arange(head_size).reshape(2, -1).T.ravel()
    for name, tensor in safetensors.deserialize((directory / "model.safetensors").read_bytes()):
        stored = numpy.frombuffer(tensor["data"], numpy.uint8)
        weights = gguf.dequantize(stored, gguf.GGMLQuantizationType.BF16).reshape(tensor["shape"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            heads = weights.reshape(-1, head_size, weights.shape[-1])
            weights = heads[:, paired].reshape(weights.shape)
        if weights.ndim > 1:
            weights = weights.astype(numpy.float16)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights)


def main(target):
    patterns = ["*.json", "merges.txt", "model.safetensors"]
    directory = Path(snapshot_download(REPOSITORY, allow_patterns=patterns))
    config = json.loads((directory / "config.json").read_text())
    partial_path = target.with_suffix(".part")
    writer = gguf.GGUFWriter(partial_path, "llama")
    add_hyperparameters(writer, config)
    add_vocabulary(writer, directory)
    add_weights(writer, directory, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial_path.replace(target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
