"""The engine adapters, one package each. An adapter imports its engine only when it is used."""
