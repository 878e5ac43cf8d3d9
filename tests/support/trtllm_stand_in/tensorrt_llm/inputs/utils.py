def apply_chat_template(
    *,
    model_type,
    tokenizer,
    processor,
    conversation,
    add_generation_prompt,
    mm_placeholder_counts,
    tools=None,
    documents=None,
    chat_template=None,
    chat_template_kwargs=None,
):
    assert len(mm_placeholder_counts) == len(conversation)
    return tokenizer.apply_chat_template(
        conversation,
        tokenize=False,
        add_generation_prompt=add_generation_prompt,
        tools=tools,
        documents=documents,
        chat_template=chat_template,
        **chat_template_kwargs or {},
    )
