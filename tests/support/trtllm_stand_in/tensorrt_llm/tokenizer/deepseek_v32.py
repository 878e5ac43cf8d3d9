from tensorrt_llm.llmapi.tokenizer import TransformersTokenizer


class DeepseekV32Tokenizer(TransformersTokenizer):
    """A tokenizer that renders chats with code instead of a template."""

    def apply_chat_template(self, conversation, **options):
        return "".join(f"[{m['role']}]{m['content']}" for m in conversation) + "[assistant]"
