"""Backends turn tokens into logits. Each imports its library only when it is used."""
