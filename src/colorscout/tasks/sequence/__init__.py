"""Tasks that are sequences of tokens: the public base class, and the built-in families."""
