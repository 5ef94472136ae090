"""`check`: finds the sentences of RAG answers that their passages do not support."""
