#!/bin/sh
# Tests a client against a simulated dyn server, with no GPU. Arguments are passed to `dyn run`.
set -eu

# The script starts a server, which then runs the script again with --inside.
if [ "${1:-}" != --inside ]; then
  exec dyn run "$@" --backend sim --exec "sh '$0' --inside"
fi

curl --fail --silent --show-error --noproxy '*' "$OPENAI_BASE_URL/chat/completions" \
  --header "Authorization: Bearer $OPENAI_API_KEY" \
  --data '{"messages": [{"role": "user", "content": "Hi"}], "dyn": {"sim": {"reply": "It works."}}}' |
  grep -o 'It works.'

dyn bench --requests 20 --max-tokens 8 --require 'output_tokens>=160'
