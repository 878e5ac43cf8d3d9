from tensorrt_llm.llmapi.tokenizer import TransformersTokenizer


class DeepseekV32Tokenizer(TransformersTokenizer):
    """Stands for those that render chats with code, and not with a template."""

    def apply_chat_template(self, conversation, **options):
        return "".join(f"[{m['role']}]{m['content']}" for m in conversation) + "[assistant]"
