from tokenizers import Tokenizer, processors

from dyn_cli.api import Chat, Text, default_preprocessor
from tests.support.chats import say
from tests.support.models import copy_model, read_card

BOS = 1


def test_a_chat_gets_one_bos_and_so_does_a_raw_prompt(tmp_path):
    file = str(copy_model(tmp_path) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    tokenizer.post_processor = processors.TemplateProcessing("bos $A", None, [("bos", BOS)])
    tokenizer.enable_truncation(2)  # dyn must ignore this.
    tokenizer.save(file)
    card = read_card(tmp_path, chat_template="{{ bos_token }}{{ messages[0].content }} you two")
    encode = default_preprocessor(card).encode
    ids = encode(Chat(messages=[say("user", "Hi")])).token_ids
    assert ids == encode(Text("Hi you two")).token_ids
    assert (ids[0], ids.count(BOS), len(ids)) == (BOS, 1, 4)


def test_decode_keeps_special_tokens(card):
    preprocessor = default_preprocessor(card)
    assert preprocessor.decode(preprocessor.encode(Text("a<|im_end|>")).token_ids) == "a<|im_end|>"
