"""A tiny Qwen2.5-VL with random weights, since SGLang has no class for a small trained model."""

import json

import torch
import transformers

from tests.support.media import FIRST_MEDIA_TOKEN, make_media_model


def make_tiny_qwen_vl(directory):
    torch.manual_seed(0)
    make_media_model(directory)
    names = ("vision_start", "vision_end", "image", "video")
    config = transformers.Qwen2_5_VLConfig(
        text_config={
            "vocab_size": 49216,
            "hidden_size": 256,
            "intermediate_size": 256,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 1024,
            "initializer_range": 0.2,
            "rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]},
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
        vision_config={
            "hidden_size": 128,
            "intermediate_size": 128,
            "out_hidden_size": 256,
            "depth": 2,
            "num_heads": 2,
            "fullatt_block_indexes": [1],
            "initializer_range": 0.2,
        },
        **{f"{name}_token_id": FIRST_MEDIA_TOKEN + n for n, name in enumerate(names)},
    )
    transformers.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(directory)
    preprocessor = {
        "processor_class": "Qwen2_5_VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "min_pixels": 56 * 56,
        "max_pixels": 224 * 224,
    }
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return directory
